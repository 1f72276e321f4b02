//! A stub supervised process for Windows, which has no process groups or descriptor passing.

use std::convert::Infallible;
use std::net::TcpListener;
use std::path::Path;
use std::process::Child;

use anyhow::Result;
use bulwark_common::InputError;

use crate::supervisor_messages::{Order, Report, Setup};

pub struct SupervisedProcess {
    pub supervisor: Child,
    never: Infallible,
}

fn unsupported() -> InputError {
    InputError::new("native agents do not run on Windows").hint("use WSL, or build the agent as a component")
}

pub fn check_isolation(_: &Path) -> Result<(), String> {
    Err(refusal().message)
}

pub fn supervise() -> Result<()> {
    Err(refusal().into())
}

impl Process {
    pub fn prepare(_: &Path, _: &Path, _: &Setup) -> Result<(Self, Vec<TcpListener>)> {
        Err(refusal().into())
    }

    pub fn start(&self, _: &Order) -> Result<()> {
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

    pub async fn wait(&self) -> Result<Report> {
        match self.never {}
    }
}
