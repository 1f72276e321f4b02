//! One sandbox of a native agent, with its listeners, clock and template. It serves one trial at a time.

use std::cell::RefCell;
use std::net::{Ipv4Addr, TcpListener};
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bulwark_clock::CLOCK_VARIABLE;
use bulwark_common::temp::TempFolder;
use bulwark_core::Target;
use bulwark_core::target::Socket;
use bulwark_http::ServiceListener;
use bulwark_sandbox::{CannotStart, Process, Program, Sandbox, Streams, Template};
use bulwark_sim::{TrialHandle, VIRTUAL_EPOCH, shared_time};
use itertools::Itertools;

use crate::environment::{Environment, fill_port, listener_services};
use crate::launch::{Launcher, command_of};
use crate::support_files::{IMPORTS_FILE, LEARNED_FOLDER, LIBRARY_FILE, NODE_CACHE};
use crate::virtual_time::VirtualTime;

/// A sandbox's own ports are the same in every trial, since an error message that names one may reach a trace.
const SERVER_PORT: u16 = 24_600;
const FIRST_LISTENER_PORT: u16 = 24_601;
/// How many runs of a command can be at work at once. Another waits until one has ended.
const MAX_PROCESSES: usize = 3;
/// What the monotonic clock reads at the start. A trial's reading is later than any that its template saw.
const TEMPLATE_UPTIME: Duration = Duration::from_secs(1_000);
const TRIAL_UPTIME: Duration = Duration::from_secs(10_000);
/// A long deadline is for waits, which take no real time, so it gives no more than this to compute in.
const MAX_DEFAULT_REAL_TIME_MS: u64 = 300_000;
/// Tells a forked Python which of its template's ports have become others, since a library may have read one.
const PORTS_VARIABLE: &str = "BULWARK_PORTS";
/// The file in which `hooks/bulwark_template.py` says why it will not fork.
const WHY_COLD_FILE: &str = "why-cold";
const COMMAND_HINT: &str = "the command is a list: the program, then each argument; the program must be on PATH, or be an executable file with a path from the folder that the agent runs in";

/// How each of an agent's processes starts.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    Cold,
    /// Cold, and it notes what Python imports and keeps what Node compiles, for later trials.
    Learning,
    Forked,
}

#[derive(Clone, Copy)]
pub struct Mode {
    pub is_virtual: bool,
    pub start: Start,
}

/// A template could not be made. It reads after "since".
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CannotFork(pub String);

/// The listeners of one process. Processes that run at once have their own, so that their calls can be told apart.
pub struct Listeners {
    pub sockets: Vec<ServiceListener>,
    /// Where a chat loop asks for its next turn, and that port's number in the sandbox.
    pub chat: (TcpListener, u16),
    /// The variables that lead a process here, and not to the first listeners.
    variables: Vec<(String, String)>,
}

pub struct Instance {
    pub launcher: Launcher,
    pub sandbox: Sandbox,
    pub listeners: Vec<Listeners>,
    /// The ports that the manifest lets the agent reach, each with the listener that stands for it.
    pub relays: Vec<(TcpListener, u16)>,
    /// The port that the agent must listen on, if it is a server.
    pub port: u16,
    pub has_own_ports: bool,
    pub time: Option<VirtualTime>,
    program: Program,
    template: Option<Template>,
    /// The processes that have been started and not yet ended.
    running: RefCell<Vec<i32>>,
    /// A folder that the sandbox really writes to, for the clock.
    shared: TempFolder,
}

pub fn start_date(target: &Target) -> Duration {
    target.agent.starts_at.unwrap_or(VIRTUAL_EPOCH)
}

/// Returns how long an agent in virtual time may compute in one trial.
pub fn real_time_limit(target: &Target) -> Duration {
    let limits = &target.limits;
    Duration::from_millis(
        limits.startup_ms + limits.real_time_ms.unwrap_or(limits.deadline_ms.min(MAX_DEFAULT_REAL_TIME_MS)),
    )
}

impl Instance {
    pub fn open(launcher: &Launcher, target: &Target, mode: Mode) -> Result<Self> {
        let (mut settings, shared) = (launcher.settings(target)?, TempFolder::new("clock")?);
        settings.kept.push(shared.path().canonicalize()?);
        if mode.start == Start::Learning {
            settings.kept.push(launcher.files.path(LEARNED_FOLDER).canonicalize()?);
        }
        let (services, has_own_ports) = (listener_services(target), settings.has_own_ports());
        let processes = if target.agent.server.is_some() { 1 } else { MAX_PROCESSES };
        let listener_count = processes * (services.len() + 1);
        settings.ports.extend((FIRST_LISTENER_PORT..).take(listener_count));
        for socket in target.agent.sockets.iter().filter(|_| has_own_ports) {
            if let Socket::Port(port) = socket {
                settings.ports.push(*port);
            }
        }
        let (sandbox, mut opened) = Sandbox::open(&launcher.supervisor, &settings)?;
        let (relays, mut opened) = (opened.split_off(listener_count), opened.into_iter());
        let one_set = |_| {
            let listener = |(service, (socket, port))| ServiceListener { socket, port, service };
            let sockets = services.iter().copied().zip(&mut opened).map(listener).collect();
            Listeners { sockets, chat: opened.next().expect("there is one more"), variables: Vec::new() }
        };
        let mut listeners = Vec::from_iter((0..processes).map(one_set));

        let free_port = || anyhow::Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port());
        let port = match target.agent.server.as_ref().map(|server| server.port) {
            Some(None) => Some(if has_own_ports { SERVER_PORT } else { free_port()? }),
            named => named.flatten(),
        };
        let mut environment = launcher.environment(target, &listeners[0].sockets, port);
        for index in 1..processes {
            let own = launcher.environment(target, &listeners[index].sockets, port);
            listeners[index].variables = own.changes_from(&environment);
            if mode.start == Start::Forked {
                let shift = listeners[0].sockets.iter().zip(&listeners[index].sockets);
                let shift = shift.map(|(first, own)| format!("{}:{}", first.port, own.port)).join(",");
                listeners[index].variables.push((PORTS_VARIABLE.into(), shift));
            }
        }
        add_mode(&mut environment, launcher, &shared, mode);
        let command = command_of(target).iter().map(|word| fill_port(word, port)).collect();
        let time =
            mode.is_virtual.then(|| VirtualTime::new(&shared.path().join("clock"), sandbox.proc_folder()));
        let mut instance = Self {
            launcher: launcher.clone(),
            port: port.unwrap_or_default(),
            time: time.transpose()?,
            program: Program::new(command, environment.0),
            template: None,
            sandbox,
            running: RefCell::default(),
            listeners,
            relays,
            has_own_ports,
            shared,
        };
        if mode.start == Start::Forked {
            instance.template = Some(instance.start_template(target).map_err(|error| {
                let said = std::fs::read_to_string(instance.shared.path().join(WHY_COLD_FILE));
                CannotFork(said.unwrap_or_else(|_| error.to_string()))
            })?);
        }
        Ok(instance)
    }

    /// Runs the agent's command until its Python has imported the libraries, and waits to be forked.
    fn start_template(&self, target: &Target) -> Result<Template> {
        let mut program = self.program.clone();
        let files = [self.launcher.files.path(IMPORTS_FILE), self.shared.path().join(WHY_COLD_FILE)];
        let names = ["BULWARK_TEMPLATE", "BULWARK_WHY_COLD"];
        program
            .environment
            .extend(names.into_iter().zip(files).map(|(name, file)| (name.into(), file.into())));
        let (limit, spawn) =
            (Duration::from_millis(target.limits.startup_ms), || self.sandbox.spawn_template(program));
        let late = || anyhow!("its imports wait for something, such as its task or a service");
        let template = match &self.time {
            None => spawn()
                .and_then(|template| if template.is_ready(limit)? { Ok(template) } else { Err(late()) })?,
            Some(time) => {
                time.reset(0, start_date(target), TEMPLATE_UPTIME, real_time_limit(target));
                let template = time.start(spawn, |template| template.process.pid)?;
                while !template.is_ready(Duration::ZERO)? {
                    if time.has_ended()
                        || time.now() >= limit
                        || time.run_until(limit, &self.sandbox).is_err()
                    {
                        return Err(late());
                    }
                }
                time.end();
                template
            }
        };
        anyhow::ensure!(!self.drop_connections(), "a library calls a service as it is imported");
        self.sandbox.spare_processes().map(|()| template)
    }

    /// Closes the connections that nobody has accepted, and returns whether there were any.
    fn drop_connections(&self) -> bool {
        let others =
            self.relays.iter().chain(self.listeners.iter().map(|set| &set.chat)).map(|(socket, _)| socket);
        let sockets = self.listeners.iter().flat_map(|set| &set.sockets);
        let listeners = sockets.map(|listener| &listener.socket).chain(others);
        listeners.flat_map(|socket| socket.incoming().map_while(Result::ok)).count() > 0
    }

    /// Removes every trace of the last trial, and seeds the next.
    pub fn reset(&self, target: &Target, seed: u64) -> Result<()> {
        self.drop_connections();
        if let Some(time) = &self.time {
            time.reset(seed, shared_time::start_date(), TRIAL_UPTIME, real_time_limit(target));
        }
        self.sandbox.reset()
    }

    /// Returns the value of one of the agent's variables, or "" if it has none.
    pub fn variable(&self, name: &str) -> String {
        let value = self.program.environment.iter().find(|(own, _)| own == name);
        value.map_or(String::new(), |(_, value)| value.to_string_lossy().into())
    }

    /// Gives a run that a fault has added its own real time to compute in.
    pub fn allow_for(&self, run: &TrialHandle) {
        if let Some(time) = self.time.as_ref().filter(|_| run.repeat_number().is_some()) {
            time.add_real_time(real_time_limit(run.target()));
        }
    }

    /// Starts the agent. `variables` gets the inode of its stdin, and gives what to add to its environment.
    pub fn start(
        &self,
        target: &Target,
        listeners: &Listeners,
        variables: impl FnOnce(u64) -> Vec<(String, String)>,
    ) -> Result<(Process, Streams)> {
        let variables = |inode| [variables(inode), listeners.variables.clone()].concat();
        let start = || match &self.template {
            Some(template) => template.fork(variables),
            None => self.sandbox.spawn(&self.program, variables),
        };
        let started = match &self.time {
            Some(time) => time.start(start, |(process, _)| process.pid),
            None => start(),
        };
        self.running.borrow_mut().extend(started.iter().map(|(process, _)| process.pid));
        started.map_err(|error| match error.downcast::<CannotStart>() {
            Ok(CannotStart(cause)) => {
                target.agent.origin.key("command").error(cause).hint(COMMAND_HINT).into()
            }
            Err(other) => other,
        })
    }

    /// Waits until a process has ended. If it was the last, it then ends all that they started.
    pub async fn wait(&self, process: &Process) -> Result<ExitStatus> {
        let status = match &self.time {
            // The clock must not move between the process's end and the news of it.
            Some(time) => {
                time.process_ended(process.pid).await;
                process.wait_blocking()?
            }
            None => process.wait().await?,
        };
        self.running.borrow_mut().retain(|pid| *pid != process.pid);
        if self.running.borrow().is_empty() {
            self.kill()?;
        }
        Ok(status)
    }

    /// Ends one process, and leaves any other that is running.
    pub fn kill_process(&self, process: &Process) -> Result<()> {
        if self.running.borrow().iter().all(|pid| *pid == process.pid) {
            return self.kill();
        }
        self.sandbox.kill_group(process)?;
        process.wait_blocking()?;
        self.time.iter().for_each(|time| time.end_process(process.pid));
        Ok(())
    }

    /// Ends the agent and all its descendants.
    pub fn kill(&self) -> Result<()> {
        self.running.take();
        self.time.iter().for_each(VirtualTime::end);
        self.sandbox.kill(false)
    }
}

/// Adds the variables that give the agent its clock, and its faster start.
fn add_mode(environment: &mut Environment, launcher: &Launcher, shared: &TempFolder, mode: Mode) {
    let files = &launcher.files;
    // A chat loop's answer must be out before it asks for the next turn.
    environment.set(&["PYTHONUNBUFFERED"], "1");
    environment.set(&["NODE_COMPILE_CACHE"], files.path(NODE_CACHE));
    if mode.start == Start::Learning {
        environment.set(&["BULWARK_LEARN"], files.path(IMPORTS_FILE));
    }
    if mode.is_virtual || mode.start == Start::Forked {
        environment.prepend("LD_PRELOAD", files.path(LIBRARY_FILE), ":");
        // These libraries would start threads as they are imported, which spin on the processor's own clock.
        for name in ["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"] {
            environment.0.entry(name.into()).or_insert("1".into());
        }
    }
    if mode.is_virtual {
        environment.set(&[&CLOCK_VARIABLE.to_string_lossy()], shared.path().join("clock"));
    }
}
