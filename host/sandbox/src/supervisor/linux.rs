//! Sets up each kind of isolation on Linux.

use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::sys::personality::{self, Persona};
use rustix::process::DumpableBehavior;

use super::copy::CopiedFiles;
use super::overlay::Overlays;
use super::parts::{Confine, Files};
use super::ports::Ports;
use super::{filter, gatekeeper, restrict};
use crate::{Isolation, Settings, namespaces};

/// Isolates the supervisor, which must have one thread. It changes `settings` to the paths that then hold.
pub fn isolate(settings: &mut Settings, scratch: &Path, ports: &Ports) -> Result<(Box<dyn Files>, Confine)> {
    if let Some(mounts) = settings.mounts.take() {
        mounts.apply()?;
        let paths = [&mut settings.folder, &mut settings.workdir].into_iter().chain(&mut settings.kept);
        paths.for_each(|path| *path = mounts.locate(path));
    }
    if settings.isolation == Isolation::Namespaces {
        namespaces::enter_sandbox(settings.is_network_open)?;
    }
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
        .context("cannot become a subreaper")?;
    // Under another name, it outlives a `pkill bulwark` for long enough to clean up. Python's hook knows it too.
    std::fs::write("/proc/self/comm", "agent-sandbox")?;
    // A program of the same user could otherwise reach the real files through this process.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // Python orders sets by address, so addresses must repeat. Where that is refused, the repeat check says so.
    let _ = personality::get().and_then(|persona| personality::set(persona | Persona::ADDR_NO_RANDOMIZE));
    Ok(match settings.isolation {
        Isolation::Namespaces => {
            let overlays = Overlays::new(settings, scratch)?;
            let root = overlays.root();
            let confine = move || {
                unshare(CloneFlags::CLONE_FS)?;
                nix::unistd::chroot(&root)?;
                restrict::drop_privileges()
            };
            (Box::new(overlays), Box::new(confine))
        }
        Isolation::Landlock => {
            let files = CopiedFiles::new(settings, scratch)?;
            let (settings, scratch) = (settings.clone(), scratch.to_owned());
            let requests = gatekeeper::start(&settings, &scratch, ports.clone())?;
            let confine = move || {
                restrict::drop_privileges()?;
                restrict::restrict_files(&settings, &scratch)
                    .context("the system has no Landlock of version 3")?;
                let listener =
                    filter::install(settings.is_network_open).context("the system refuses seccomp")?;
                Ok(requests.send(listener)?)
            };
            (Box::new(files), Box::new(confine))
        }
        Isolation::None => (Box::new(CopiedFiles::new(settings, scratch)?), Box::new(|| Ok(()))),
    })
}

/// Makes TCP deliver each byte within the call that sends it. Other congestion controls pace with real timers.
#[expect(unsafe_code, reason = "the standard library does not have this option")]
pub fn send_at_once(socket: &impl AsFd) {
    let (fd, name) = (socket.as_fd().as_raw_fd(), c"reno");
    // SAFETY: The pointer and the length are those of `name`.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, libc::TCP_CONGESTION, name.as_ptr().cast(), 4) };
}
