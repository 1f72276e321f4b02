//! A stub supervised process for Windows, which has no process groups or descriptor passing.

use std::convert::Infallible;
use std::net::TcpListener;
use std::path::Path;
use std::process::Child;

use anyhow::Result;
use bulwark_common::InputError;

use crate::supervisor_messages::{ExitReport, SpawnRequest, SupervisorSetup};

pub struct SupervisedProcess {
    pub supervisor: Child,
    never: Infallible,
}

fn unsupported() -> InputError {
    InputError::new("native agents do not run on Windows").hint("use WSL, or build the agent as a component")
}

pub fn check_isolation(_: &Path) -> Result<()> {
    Err(unsupported().into())
}

pub fn supervise() -> Result<()> {
    Err(unsupported().into())
}

impl SupervisedProcess {
    pub fn prepare(_: &Path, _: &Path, _: &SupervisorSetup) -> Result<(Self, Vec<TcpListener>)> {
        Err(unsupported().into())
    }

    pub fn start(&self, _: &SpawnRequest) -> Result<()> {
        match self.never {}
    }

    pub fn connect(&self, _: u16) -> Option<tokio::net::TcpStream> {
        match self.never {}
    }

    pub fn has_ended(&mut self) -> bool {
        match self.never {}
    }

    pub fn kill(&self) {
        match self.never {}
    }

    pub async fn wait(&self) -> Result<ExitReport> {
        match self.never {}
    }
}
