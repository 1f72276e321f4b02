//! Bulwark's end of one supervised process.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use tokio::io::AsyncReadExt;

use crate::descriptors;
use crate::supervisor_messages::{ExitReport, SUPERVISE_COMMAND, SpawnRequest, SupervisorSetup};

/// A supervised agent. Dropping it kills the whole process tree. It needs no runtime, so can outlive a trial.
pub struct SupervisedProcess {
    pub supervisor: Child,
    control: UnixStream,
    connect_channel: Option<UnixStream>,
}

/// Tests whether this system can put an agent in a network namespace. The error says why not.
pub fn check_isolation(supervisor: &Path) -> Result<()> {
    let setup = SupervisorSetup { isolate: true, listeners: 1 };
    let prepared = SupervisedProcess::prepare(supervisor, Path::new("/"), &setup);
    prepared.map(drop).map_err(|error| anyhow!("{error:#}"))
}

impl SupervisedProcess {
    /// Starts a supervisor, but not yet the agent. Also returns listeners on the agent's loopback.
    pub fn prepare(
        supervisor: &Path,
        folder: &Path,
        setup: &SupervisorSetup,
    ) -> Result<(Self, Vec<TcpListener>)> {
        let (control, theirs) = UnixStream::pair()?;
        let mut command = Command::new(supervisor);
        command.arg(SUPERVISE_COMMAND).current_dir(folder).env_clear();
        // In a group of its own, the supervisor survives a Ctrl-C for long enough to clean up.
        command.process_group(0).stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).stderr(Stdio::piped());
        let supervisor = command.spawn().context("cannot start the agent's supervisor")?;
        drop(command);
        let mut process = Self { supervisor, control, connect_channel: None };
        process.send_message(setup)?;
        process.connect_channel = Some(process.receive_descriptor()?.into());
        let mut listeners = Vec::new();
        for _ in 0..setup.listeners {
            let listener = TcpListener::from(process.receive_descriptor()?);
            listener.set_nonblocking(true)?;
            listeners.push(listener);
        }
        Ok((process, listeners))
    }

    fn send_message(&self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        (&self.control).write_all(line.as_bytes()).context("cannot reach the agent's supervisor")
    }

    fn receive_descriptor(&self) -> Result<OwnedFd> {
        descriptors::receive(&self.control)?.ok_or_else(|| {
            let mut reason = String::new();
            let _ = (&self.control).read_to_string(&mut reason);
            anyhow!(if reason.is_empty() { "the agent's supervisor ended early".into() } else { reason })
        })
    }

    pub fn start(&self, request: &SpawnRequest) -> Result<()> {
        self.send_message(request)?;
        Ok(self.control.set_nonblocking(true)?)
    }

    /// Connects to a port on the agent's loopback. Returns `None` if nothing listens there.
    pub fn connect(&self, port: u16) -> Option<tokio::net::TcpStream> {
        let mut channel = self.connect_channel.as_ref()?;
        channel.write_all(&port.to_be_bytes()).ok()?;
        let stream = TcpStream::from(descriptors::receive(channel).ok()??);
        stream.set_nonblocking(true).ok()?;
        tokio::net::TcpStream::from_std(stream).ok()
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.supervisor.try_wait(), Ok(None))
    }

    /// Tells the supervisor to end the agent.
    pub fn kill(&self) {
        let _ = self.control.shutdown(Shutdown::Write);
    }

    /// Waits until the agent and all its descendants have ended.
    pub async fn wait(&self) -> Result<ExitReport> {
        let mut report = Vec::new();
        let _ = tokio::net::UnixStream::from_std(self.control.try_clone()?)?.read_to_end(&mut report).await;
        serde_json::from_slice(&report).context("the agent's supervisor ended without a report")
    }
}

impl Drop for SupervisedProcess {
    fn drop(&mut self) {
        self.kill();
        let _ = self.supervisor.wait();
    }
}
