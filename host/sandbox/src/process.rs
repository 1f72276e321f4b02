//! Bulwark's end of a process in a sandbox, and of a template that forks such processes.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::{Streams, descriptors};

pub struct Process {
    /// Its id inside the sandbox.
    pub pid: i32,
    status_socket: UnixStream,
    status: OnceLock<ExitStatus>,
}

/// The descriptors of a process that is about to start.
pub(crate) struct Pipes {
    ours: (Streams, UnixStream),
    /// Its stdin, stdout and stderr, and the socket for its exit status.
    theirs: [OwnedFd; 4],
    /// The inode of its stdin, by which it can tell that pipe from any other.
    pub stdin_inode: u64,
}

impl Pipes {
    pub fn new() -> Result<Self> {
        let ((stdin, to_stdin), (from_stdout, stdout)) = (std::io::pipe()?, std::io::pipe()?);
        let ((from_stderr, stderr), (our_status, status)) = (std::io::pipe()?, UnixStream::pair()?);
        let stdin = File::from(OwnedFd::from(stdin));
        let streams = Streams {
            stdin: OwnedFd::from(to_stdin).into(),
            stdout: OwnedFd::from(from_stdout).into(),
            stderr: OwnedFd::from(from_stderr).into(),
        };
        let stdin_inode = stdin.metadata()?.ino();
        let theirs = [stdin.into(), stdout.into(), stderr.into(), status.into()];
        Ok(Self { ours: (streams, our_status), theirs, stdin_inode })
    }

    pub fn theirs(&self) -> [BorrowedFd<'_>; 4] {
        self.theirs.each_ref().map(AsFd::as_fd)
    }

    pub fn into_process(self, pid: i32) -> (Process, Streams) {
        (Process { pid, status_socket: self.ours.1, status: OnceLock::new() }, self.ours.0)
    }
}

fn read_number(mut socket: &UnixStream) -> std::io::Result<i32> {
    let mut number = [0; 4];
    socket.read_exact(&mut number).map(|()| i32::from_ne_bytes(number))
}

impl Process {
    /// Waits until the process has ended, and blocks the thread meanwhile.
    pub fn wait_blocking(&self) -> Result<ExitStatus> {
        if let Some(status) = self.status.get() {
            return Ok(*status);
        }
        self.status_socket.set_nonblocking(false)?;
        let raw =
            read_number(&self.status_socket).context("the agent's supervisor ended without a report")?;
        Ok(*self.status.get_or_init(|| ExitStatus::from_raw(raw)))
    }

    pub async fn wait(&self) -> Result<ExitStatus> {
        if self.status.get().is_none() {
            self.status_socket.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(self.status_socket.try_clone()?)?.readable().await?;
        }
        self.wait_blocking()
    }
}

/// A process that has loaded a program's libraries, and forks to run the program.
pub struct Template {
    pub process: Process,
    pub(crate) socket: UnixStream,
    /// These stay open, so that a wrapper that reads its task waits, and never becomes a template.
    pub(crate) _streams: Streams,
}

impl Template {
    /// Waits up to `limit` for the template to say that it is ready. It is an error if it has ended.
    pub fn is_ready(&self, limit: Duration) -> Result<bool> {
        self.socket.set_read_timeout(Some(limit.max(Duration::from_micros(1))))?;
        let said = read_number(&self.socket);
        self.socket.set_read_timeout(None)?;
        match said {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            said => said.map(|_| true).context("the template ended"),
        }
    }

    /// Forks a process. `variables` gets the inode of its stdin, and gives what to add to its environment.
    pub fn fork(&self, variables: impl FnOnce(u64) -> Vec<(String, String)>) -> Result<(Process, Streams)> {
        let (pipes, (reader, mut writer)) = (Pipes::new()?, std::io::pipe()?);
        for (name, value) in variables(pipes.stdin_inode) {
            write!(writer, "{name}={value}\0")?;
        }
        drop(writer);
        let [stdin, stdout, stderr, status] = pipes.theirs();
        descriptors::send(&self.socket, &[stdin, stdout, stderr, reader.as_fd(), status])?;
        let pid = read_number(&self.socket).context("the agent's template process has ended")?;
        ensure!(pid > 0, "the agent's template process cannot fork");
        Ok(pipes.into_process(pid))
    }
}
