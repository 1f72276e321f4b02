//! Enters Linux namespaces: for mounts, for processes, and the one that leaves an agent only its loopback.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::ForkResult;
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::process::Signal;

/// Moves this process into a new mount namespace, and into the `others`. It must have only one thread.
pub fn enter_mount_namespace(others: CloneFlags) -> Result<()> {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let kinds = CloneFlags::CLONE_NEWNS | others;
    if unshare(kinds).is_err() {
        unshare(CloneFlags::CLONE_NEWUSER | kinds).context("the system refuses namespaces")?;
        // Map the user and group to themselves, so that the agent still owns its files.
        let (user, group) = (format!("{user} {user} 1"), format!("{group} {group} 1"));
        for (file, line) in [("setgroups", "deny"), ("uid_map", &user), ("gid_map", &group)] {
            fs::write(format!("/proc/self/{file}"), line).context("the system refuses a user namespace")?;
        }
    }
    // Without this, the mounts could spread to the user's own view of the files.
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
        .context("the system refuses a mount namespace")
}

pub fn bind(from: &Path, onto: &Path) -> nix::Result<()> {
    mount(Some(from), onto, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
}

/// Mounts a new file system of this kind.
pub fn mount_new(kind: &str, onto: &Path, options: &str) -> nix::Result<()> {
    let flags = if kind == "devpts" { MsFlags::MS_NOSUID } else { MsFlags::MS_NOSUID | MsFlags::MS_NODEV };
    mount(Some(kind), onto, Some(kind), flags, Some(options))
}

/// Enters all of a sandbox's namespaces, and returns in a child that is process 1 there.
/// When that child ends, for whatever reason, the kernel ends every process and mount of the sandbox.
#[expect(unsafe_code, reason = "only a child can be in a new namespace of processes")]
pub fn enter_sandbox(is_network_open: bool) -> Result<()> {
    let network = if is_network_open { CloneFlags::empty() } else { CloneFlags::CLONE_NEWNET };
    enter_mount_namespace(CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC | network)?;
    // SAFETY: This process has one thread.
    if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }? {
        let _ = nix::sys::wait::waitpid(child, None);
        std::process::exit(0);
    }
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    mount_new("proc", Path::new("/proc"), "").context("the system refuses a new /proc")?;
    if !is_network_open {
        bring_up_loopback().context("cannot bring up loopback in a network namespace")?;
        // Otherwise one trial's closed connections could keep the next trial's server from its port.
        let _ = fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0");
    }
    Ok(())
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
