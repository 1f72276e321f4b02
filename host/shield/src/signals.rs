//! Receives the signals that end shield, and forwards them to a wrapped command.

#[cfg(unix)]
pub use self::unix::*;
#[cfg(not(unix))]
pub use self::windows::*;

#[cfg(unix)]
mod unix {
    use std::io::IsTerminal;
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    pub use rustix::process::Signal;
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, kill_process, kill_process_group, setrlimit};
    use tokio::process::{Child, Command};
    use tokio::signal::unix::{self, SignalKind, signal};

    pub struct ShutdownSignals([unix::Signal; 3]);

    impl ShutdownSignals {
        pub fn new() -> std::io::Result<Self> {
            Ok(Self([
                signal(SignalKind::terminate())?,
                signal(SignalKind::interrupt())?,
                signal(SignalKind::hangup())?,
            ]))
        }

        pub async fn next(&mut self) -> Signal {
            let [terminate, interrupt, hang_up] = &mut self.0;
            tokio::select! {
                biased;
                _ = terminate.recv() => Signal::TERM,
                _ = interrupt.recv() => Signal::INT,
                _ = hang_up.recv() => Signal::HUP,
            }
        }
    }

    /// A command and the processes that it starts, as a target for signals.
    pub struct ProcessGroup {
        leader: Option<Pid>,
        is_group: bool,
    }

    impl ProcessGroup {
        pub fn spawn(command: &mut Command) -> std::io::Result<(Child, Self)> {
            // On a terminal the command stays in our process group, or it could not read its input.
            let is_group = !std::io::stdin().is_terminal();
            let child = if is_group { command.process_group(0) } else { command }.spawn()?;
            let leader = child.id().and_then(|id| Pid::from_raw(id as i32));
            Ok((child, Self { leader, is_group }))
        }

        pub fn forward(&self, signal: Signal) {
            let _ = match self.leader {
                Some(leader) if self.is_group => kill_process_group(leader, signal),
                // Do not forward SIGINT: the terminal has already sent Ctrl-C to the command.
                Some(leader) if signal != Signal::INT => kill_process(leader, signal),
                _ => Ok(()),
            };
        }

        pub fn kill(&self, _: &mut Child) {
            self.forward(Signal::KILL);
        }
    }

    /// Returns the exit code as a shell would: 128 plus the signal's number for a killed process.
    pub fn exit_code(status: ExitStatus) -> u8 {
        status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
    }

    /// Raises the limit on open files, since the usual soft limit is too low for a thousand runs.
    pub fn raise_open_file_limit() {
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}

#[cfg(not(unix))]
mod windows {
    use std::process::ExitStatus;

    use tokio::process::{Child, Command};

    pub struct Signal;
    pub struct ShutdownSignals(tokio::signal::windows::CtrlC);
    pub struct ProcessGroup;

    impl Signals {
        pub fn new() -> std::io::Result<Self> {
            tokio::signal::windows::ctrl_c().map(Self)
        }

        pub async fn next(&mut self) -> Signal {
            self.0.recv().await;
            Signal
        }
    }

    impl Family {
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
}
