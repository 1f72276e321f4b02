//! What `signals.rs` does, for Windows, which has only Ctrl-C.

use std::process::ExitStatus;

use tokio::process::{Child, Command};

pub struct Signal;
pub struct ShutdownSignals(tokio::signal::windows::CtrlC);
pub struct ProcessGroup;

impl ShutdownSignals {
    pub fn new() -> std::io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        self.0.recv().await;
        Signal
    }
}

impl ProcessGroup {
    pub fn spawn(command: &mut Command) -> std::io::Result<(Child, Self)> {
        Ok((command.spawn()?, Self))
    }

    /// Does nothing, since the console has already sent Ctrl-C to the command.
    pub fn forward(&self, _: Signal) {}

    pub fn kill(&self, child: &mut Child) {
        let _ = child.start_kill();
    }
}

pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().and_then(|code| code.try_into().ok()).unwrap_or(1)
}

pub fn raise_open_file_limit() {}
