//! Enters Linux namespaces, including the network namespace that leaves an agent only its loopback.

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::net::{AddressFamily, SocketType, socket};

/// Moves this process into a new namespace of the kind that `what` names. It must have only one thread.
pub fn enter_namespace(kind: CloneFlags, what: &str) -> Result<()> {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    if unshare(kind).is_err() {
        unshare(CloneFlags::CLONE_NEWUSER | kind)
            .with_context(|| format!("the system refuses a {what} namespace"))?;
        // Map the user and group to themselves, so that the agent still owns its files.
        let (user, group) = (format!("{user} {user} 1"), format!("{group} {group} 1"));
        for (file, line) in [("setgroups", "deny"), ("uid_map", &user), ("gid_map", &group)] {
            std::fs::write(format!("/proc/self/{file}"), line)
                .context("the system refuses a user namespace")?;
        }
    }
    Ok(())
}

/// Moves this process into a new network namespace, and brings up its loopback.
pub fn enter_network_namespace() -> Result<()> {
    enter_namespace(CloneFlags::CLONE_NEWNET, "network")?;
    bring_up_loopback().context("cannot bring up loopback in a network namespace")
}

/// Brings up loopback as `ip link set lo up` does, by sending a netlink header and an `ifinfomsg`.
fn bring_up_loopback() -> std::io::Result<()> {
    const RTM_NEWLINK: u16 = 16;
    const REQUEST_WITH_ACK: u16 = 0x1 | 0x4;
    const LOOPBACK_INDEX: u32 = 1;
    const IFF_UP: u32 = 1;
    const HEADER_BYTES: usize = 16;

    let mut message = 32u32.to_ne_bytes().to_vec();
    message.extend([RTM_NEWLINK, REQUEST_WITH_ACK].map(u16::to_ne_bytes).concat());
    // The sequence number, the sender, the family and type, the device, its flags, and which of those to change.
    message.extend([0, 0, 0, LOOPBACK_INDEX, IFF_UP, IFF_UP].map(u32::to_ne_bytes).concat());
    let (route, mut ack) = (socket(AddressFamily::NETLINK, SocketType::RAW, None)?, [0; 256]);
    rustix::io::write(&route, &message)?;
    rustix::io::read(&route, &mut ack)?;
    match i32::from_ne_bytes(*ack[HEADER_BYTES..].first_chunk().expect("the buffer is longer")) {
        0 => Ok(()),
        error => Err(std::io::Error::from_raw_os_error(-error)),
    }
}
