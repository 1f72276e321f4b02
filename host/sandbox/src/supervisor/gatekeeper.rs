//! Decides the calls that Landlock cannot: where a socket connects, and whose mode, owner or times change.
//!
//! It connects a program's socket itself, so the program cannot change the address after it was checked.

use std::ffi::{CStr, OsStr, c_long};
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::ports::Ports;
use crate::Settings;

/// How a call names its file, in its first arguments.
#[derive(Clone, Copy)]
pub enum Naming {
    Path,
    Descriptor,
    FolderAndPath,
}

/// The calls that change a file's mode, owner, times or attributes. Those given by number are too new for libc.
pub const METADATA_CALLS: &[(c_long, Naming)] = &[
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, Naming::Path),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chown, Naming::Path),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, Naming::Path),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_utime, Naming::Path),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_utimes, Naming::Path),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_futimesat, Naming::FolderAndPath),
    (libc::SYS_setxattr, Naming::Path),
    (libc::SYS_lsetxattr, Naming::Path),
    (libc::SYS_removexattr, Naming::Path),
    (libc::SYS_lremovexattr, Naming::Path),
    (libc::SYS_fchmod, Naming::Descriptor),
    (libc::SYS_fchown, Naming::Descriptor),
    (libc::SYS_fsetxattr, Naming::Descriptor),
    (libc::SYS_fremovexattr, Naming::Descriptor),
    (libc::SYS_fchmodat, Naming::FolderAndPath),
    (libc::SYS_fchownat, Naming::FolderAndPath),
    (libc::SYS_utimensat, Naming::FolderAndPath),
    (452, Naming::FolderAndPath),
    (463, Naming::FolderAndPath),
    (466, Naming::FolderAndPath),
];

enum Decision {
    /// The gatekeeper has made the call.
    Done,
    /// The kernel makes it.
    Continue,
}

struct Gatekeeper {
    /// The folders whose files may be changed, and the sockets that may be reached besides those in them.
    own: Vec<PathBuf>,
    ports: Ports,
}

/// One call of one thread.
struct Call {
    thread: PathBuf,
    arguments: [u64; 6],
}

/// Starts the gatekeeper, and returns where to send it the filter's descriptor.
pub fn start(settings: &Settings, scratch: &Path, ports: Ports) -> Result<mpsc::Sender<OwnedFd>> {
    let own_process = pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?;
    pidfd_getfd(own_process, 0, PidfdGetfdFlags::empty())
        .context("the system refuses `pidfd_getfd`, as Docker does without `--cap-add SYS_PTRACE`")?;
    let own = [&settings.kept[..], &settings.sockets, &[scratch.into(), "/dev/shm".into()]].concat();
    let (gatekeeper, (sender, receiver)) = (Gatekeeper { own, ports }, mpsc::channel());
    std::thread::spawn(move || receiver.recv().map(|listener| gatekeeper.serve(&listener)));
    Ok(sender)
}

impl Call {
    fn read(&self, index: usize, most: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; most.min(libc::PATH_MAX as usize)];
        let memory = File::open(self.thread.join("mem"));
        let read = memory.and_then(|memory| memory.read_at(&mut bytes, self.arguments[index]));
        bytes.truncate(read.or(Err(Errno::FAULT))?);
        Ok(bytes)
    }

    /// Resolves a path as the thread would, from the folder that has this descriptor.
    fn resolve(&self, folder: i32, path: &[u8]) -> Result<PathBuf, Errno> {
        let from = if folder == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{folder}") };
        let path = CStr::from_bytes_until_nul(path).map_or(path, CStr::to_bytes);
        let from = self.thread.join(from);
        if path.is_empty() { from } else { from.join(OsStr::from_bytes(path)) }
            .canonicalize()
            .or(Err(Errno::NOENT))
    }

    fn file(&self, naming: Naming) -> Result<PathBuf, Errno> {
        let (first, path) = (self.arguments[0] as i32, |index| self.read(index, usize::MAX));
        match naming {
            Naming::Path => self.resolve(libc::AT_FDCWD, &path(0)?),
            Naming::FolderAndPath if self.arguments[1] != 0 => self.resolve(first, &path(1)?),
            // The link is not followed, since the file may have no name any more.
            Naming::Descriptor | Naming::FolderAndPath => {
                self.thread.join(format!("fd/{first}")).read_link().or(Err(Errno::BADF))
            }
        }
    }

    fn socket(&self) -> Result<OwnedFd, Errno> {
        let status = fs::read_to_string(self.thread.join("status")).unwrap_or_default();
        let pid =
            status.lines().find_map(|line| Pid::from_raw(line.strip_prefix("Tgid:")?.trim().parse().ok()?));
        let process = pidfd_open(pid.ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        pidfd_getfd(process, self.arguments[0] as i32, PidfdGetfdFlags::empty())
    }
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`, and gives it with loopback for its host, if it names this machine.
fn loopback_address(family: i32, bytes: &[u8]) -> Option<SocketAddr> {
    let host: IpAddr = match family {
        libc::AF_INET => <[u8; 4]>::try_from(bytes.get(4..8)?).ok()?.into(),
        libc::AF_INET6 => <[u8; 16]>::try_from(bytes.get(8..24)?).ok()?.into(),
        _ => return None,
    };
    let is_local = host.to_canonical().is_loopback() || host.is_unspecified();
    let loopback = match host {
        IpAddr::V6(host) if host.is_loopback() => Ipv6Addr::LOCALHOST.into(),
        // A server on `::` expects clients of IPv4 too.
        IpAddr::V6(_) => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
    };
    is_local.then(|| SocketAddr::new(loopback, u16::from_be_bytes([bytes[2], bytes[3]])))
}

impl Gatekeeper {
    #[expect(unsafe_code, reason = "seccomp's notifications are read and answered by `ioctl`")]
    fn serve(&self, listener: &OwnedFd) {
        loop {
            // SAFETY: All zeros is valid for both structures, which are the ones that the two requests take.
            unsafe {
                let mut asked: libc::seccomp_notif = std::mem::zeroed();
                if libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut asked) != 0 {
                    continue;
                }
                let call = Call { thread: format!("/proc/{}", asked.pid).into(), arguments: asked.data.args };
                let mut answer = libc::seccomp_notif_resp { id: asked.id, ..std::mem::zeroed() };
                match self.decide(asked.data.nr.into(), &call) {
                    Ok(Decision::Done) => {}
                    Ok(Decision::Continue) => answer.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
                    Err(error) => answer.error = -error.raw_os_error(),
                }
                libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer);
            }
        }
    }

    fn is_own(&self, path: &Path) -> bool {
        self.own.iter().any(|own| path.starts_with(own))
    }

    fn decide(&self, number: c_long, call: &Call) -> Result<Decision, Errno> {
        if let Some((_, naming)) = METADATA_CALLS.iter().find(|(known, _)| *known == number) {
            return if self.is_own(&call.file(*naming)?) { Ok(Decision::Continue) } else { Err(Errno::PERM) };
        }
        let address = call.read(1, call.arguments[2] as u32 as usize)?;
        let family = u16::from_ne_bytes(*address.first_chunk().ok_or(Errno::INVAL)?).into();
        match (number == libc::SYS_bind, family) {
            // Landlock decides where a Unix socket may be made.
            (true, libc::AF_UNIX | libc::AF_NETLINK) => return Ok(Decision::Continue),
            (true, _) => self.bind(call, loopback_address(family, &address).ok_or(Errno::ADDRNOTAVAIL)?)?,
            (false, libc::AF_UNIX) => {
                let path = call.resolve(libc::AT_FDCWD, &address[2..])?;
                if !self.is_own(&path) {
                    return Err(Errno::CONNREFUSED);
                }
                // A path in the scratch folder may be too long for an address.
                let file = rustix::fs::open(&path, rustix::fs::OFlags::PATH, rustix::fs::Mode::empty())?;
                let short = SocketAddrUnix::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
                rustix::net::connect(call.socket()?, &short)?;
            }
            (false, _) => {
                let mut address = loopback_address(family, &address).ok_or(Errno::NETUNREACH)?;
                address.set_port(self.ports.real(address.port()).ok_or(Errno::CONNREFUSED)?);
                rustix::net::connect(call.socket()?, &address)?;
            }
        }
        Ok(Decision::Done)
    }

    /// Binds the socket to a free port, which then stands for the one that was asked for.
    fn bind(&self, call: &Call, asked: SocketAddr) -> Result<(), Errno> {
        let socket = call.socket()?;
        // A second address of one server, for IPv6, must get the same port as the first.
        let known = self.ports.real(asked.port()).filter(|_| asked.port() != 0);
        rustix::net::bind(&socket, &SocketAddr::new(asked.ip(), known.unwrap_or(0))).or_else(|error| {
            // A socket that is for IPv6 alone refuses an address of IPv4.
            let only_six = SocketAddr::new(Ipv6Addr::LOCALHOST.into(), known.unwrap_or(0));
            if error == Errno::INVAL && asked.is_ipv6() {
                rustix::net::bind(&socket, &only_six)
            } else {
                Err(error)
            }
        })?;
        let real = SocketAddr::try_from(rustix::net::getsockname(&socket)?)?.port();
        self.ports.add(if asked.port() == 0 { real } else { asked.port() }, real);
        Ok(())
    }
}
