//! Starts an agent's command with the variables that lead its calls to shield.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_core::Target;
use bulwark_http::ServiceListener;
use bulwark_native::{Launcher, NetworkAccess, fill_port, listener_services};
use itertools::Itertools;
use tokio::process::{Child, Command};

use crate::control::CONTROL_TOKEN_VARIABLE;
use crate::signals::ProcessGroup;

pub struct Launch {
    pub launcher: Launcher,
    /// The listeners on loopback for the agent's calls.
    pub sockets: Vec<ServiceListener>,
}

impl Launch {
    /// Opens the listeners. `program` is Bulwark's own.
    pub fn listen(target: &Target, program: &Path) -> Result<Self> {
        let listen = |service| {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            listener.set_nonblocking(true).and_then(|()| ServiceListener::new(listener, service))
        };
        let sockets = listener_services(target).into_iter().map(listen).try_collect()?;
        Ok(Self { launcher: Launcher::new(program, Path::new("."), NetworkAccess::Shielded)?, sockets })
    }

    /// Starts the command. `port` is the one that it must listen on, if it is a server.
    pub fn spawn(
        &self,
        target: &Target,
        arguments: &[OsString],
        port: Option<u16>,
        set_streams: impl FnOnce(&mut Command),
    ) -> Result<(Child, ProcessGroup), InputError> {
        let filled =
            |word: &OsString| word.to_str().map_or(word.clone(), |word| fill_port(word, port).into());
        let (mut command, environment) =
            (Command::new(&arguments[0]), self.launcher.environment(target, &self.sockets, port));
        command.args(arguments[1..].iter().map(filled)).env_clear().envs(environment.0);
        set_streams(command.env_remove(CONTROL_TOKEN_VARIABLE));
        let refuse = |error| {
            InputError::new(format!("cannot start {}: {error}", arguments[0].display())).hint("after `--`, give a program on PATH or the path of an executable file, and then each argument")
        };
        ProcessGroup::spawn(&mut command).map_err(refuse)
    }
}
