//! Reads from `/proc` what the preloaded library cannot tell: that a thread has died, or blocks without it.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

/// The `/proc` of a sandbox.
pub struct Processes(pub PathBuf);

/// What a thread is doing.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activity {
    Gone,
    /// It computes, or is in a call that ends by itself, such as a read of a disk.
    Busy,
    /// It waits for another party. The number changes whenever the thread has run.
    Blocked {
        switches: u64,
        has_timeout: bool,
    },
    /// It sleeps in real time.
    Sleeping,
}

/// Classifies a system call that a thread sleeps in, given as its number and then its arguments.
#[cfg(target_os = "linux")]
fn classify(call: &[i64], switches: u64) -> Activity {
    let blocked = |has_timeout| Activity::Blocked { switches, has_timeout };
    let [number, _, _, third, fourth, fifth, ..] = *call else { return Activity::Busy };
    match number {
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep => Activity::Sleeping,
        libc::SYS_futex | libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => blocked(fourth != 0),
        libc::SYS_epoll_pwait => blocked(fourth as i32 > 0),
        libc::SYS_ppoll | libc::SYS_rt_sigtimedwait => blocked(third != 0),
        libc::SYS_pselect6 => blocked(fifth != 0),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => blocked(fourth as i32 > 0),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => blocked(third as i32 > 0),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => blocked(fifth != 0),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_pause | libc::SYS_open => blocked(false),
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_write
        | libc::SYS_writev
        | libc::SYS_sendto
        | libc::SYS_sendmsg
        | libc::SYS_sendfile
        | libc::SYS_splice
        | libc::SYS_accept
        | libc::SYS_accept4
        | libc::SYS_openat
        | libc::SYS_wait4
        | libc::SYS_waitid
        | libc::SYS_flock
        | libc::SYS_fcntl
        | libc::SYS_semop
        | libc::SYS_rt_sigsuspend => blocked(false),
        _ => Activity::Busy,
    }
}

#[cfg(not(target_os = "linux"))]
fn classify(_: &[i64], _: u64) -> Activity {
    Activity::Busy
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().trim()
}

fn is_zombie(status: &str) -> bool {
    field(status, "State").starts_with(['Z', 'X'])
}

impl Processes {
    fn read(&self, pid: i32, tid: i32, file: &str) -> Option<String> {
        let bytes = fs::read(self.0.join(format!("{pid}/task/{tid}/{file}"))).ok()?;
        Some(String::from_utf8_lossy(&bytes).into())
    }

    /// Whether every thread of the process has ended, so that its descriptors are closed.
    pub fn has_ended(&self, pid: i32) -> bool {
        self.read(pid, pid, "status")
            .is_none_or(|status| is_zombie(&status) && field(&status, "Threads") == "1")
    }

    pub fn activity(&self, pid: i32, tid: i32) -> Activity {
        let Some(status) = self.read(pid, tid, "status") else { return Activity::Gone };
        if !field(&status, "State").starts_with('S') {
            return Activity::Busy;
        }
        let switches = field(&status, "voluntary_ctxt_switches").parse().unwrap_or_default();
        let Some(call) = self.read(pid, tid, "syscall") else {
            return Activity::Blocked { switches, has_timeout: false };
        };
        let number = |word: &str| match word.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok().map(|bits| bits as i64),
            None => word.parse().ok(),
        };
        classify(&Vec::from_iter(call.split_whitespace().map_while(number)), switches)
    }

    /// Returns how long the thread has run on a processor.
    pub fn cpu_time(&self, pid: i32, tid: i32) -> Duration {
        const TICK: Duration = Duration::from_millis(10);
        let stat = self.read(pid, tid, "stat").unwrap_or_default();
        let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        TICK * after_name.skip(11).take(2).filter_map(|ticks| ticks.parse::<u32>().ok()).sum()
    }

    fn numbered(&self, folder: String) -> Vec<i32> {
        let entries = fs::read_dir(self.0.join(folder)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    pub fn threads(&self, pid: i32) -> Vec<i32> {
        self.numbered(format!("{pid}/task"))
    }

    pub fn children(&self, pid: i32, tid: i32) -> Vec<i32> {
        let listed = self.read(pid, tid, "children").unwrap_or_default();
        listed.split_whitespace().filter_map(|child| child.parse().ok()).collect()
    }

    /// Whether the process has a socket, apart from its standard streams.
    pub fn has_socket(&self, pid: i32) -> bool {
        self.numbered(format!("{pid}/fd")).into_iter().filter(|fd| *fd > 2).any(|fd| {
            let target = self.0.join(format!("{pid}/fd/{fd}")).read_link().unwrap_or_default();
            target.to_string_lossy().starts_with("socket:")
        })
    }

    /// Returns how many packets have passed through the loopback that this process uses.
    pub fn loopback_packets(&self, pid: i32) -> Option<u64> {
        let devices = fs::read_to_string(self.0.join(format!("{pid}/net/dev"))).ok()?;
        let counts = devices.lines().find_map(|line| line.trim_start().strip_prefix("lo:"))?;
        counts.split_whitespace().nth(1)?.parse().ok()
    }

    pub fn name(&self, pid: i32) -> String {
        self.read(pid, pid, "comm").unwrap_or_default().trim().into()
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_wait_for_another_party_is_blocked() {
        let of = |number, fourth| classify(&[number, 0, 0, 0, fourth, 0, 0], 7);
        assert_eq!(of(libc::SYS_futex, 0), Activity::Blocked { switches: 7, has_timeout: false });
        assert_eq!(of(libc::SYS_futex, 0x1000), Activity::Blocked { switches: 7, has_timeout: true });
        assert_eq!(
            of(libc::SYS_epoll_pwait, 0xffff_ffff),
            Activity::Blocked { switches: 7, has_timeout: false }
        );
        assert_eq!(
            [of(libc::SYS_clock_nanosleep, 0), of(libc::SYS_fsync, 0)],
            [Activity::Sleeping, Activity::Busy]
        );
    }
}
