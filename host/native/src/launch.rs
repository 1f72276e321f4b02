//! Starts a native agent under a supervisor, and describes how it ended.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::limits::MAX_NOTE_CHARS;
use bulwark_common::text::excerpt;
use bulwark_core::Target;
use bulwark_core::target::AgentProgram;
use bulwark_http::{Proxy, ProxyHandler, ServiceListener};
use bulwark_redact::without_secrets;
use itertools::Itertools;

use crate::bubblewrap::Bubblewrap;
use crate::environment::{Environment, NetworkAccess, fill_port, listener_services};
use crate::mounts::Mounts;
use crate::process::SupervisedProcess;
use crate::supervisor_messages::{ExitReport, SpawnRequest, SupervisorSetup};
use crate::support_files::SupportFiles;

const COMMAND_HINT: &str =
    "the command is a list: the program, then each argument; it runs in the target's folder";
const BYPASS_NOTE: &str = " (a client in it ignores HTTPS_PROXY, and a trial has no other network)";
const SIGNS_OF_NO_NETWORK: [&str; 6] = [
    "name resolution",
    "Name or service not known",
    "Network is unreachable",
    "ENOTFOUND",
    "EAI_AGAIN",
    "ENETUNREACH",
];

#[derive(Clone)]
pub struct Launcher {
    /// A program that calls [`supervise`](crate::supervise) when given [`SUPERVISE_COMMAND`](crate::SUPERVISE_COMMAND).
    supervisor: PathBuf,
    /// The folder that holds the agent: the target's own, or a workspace.
    folder: PathBuf,
    pub(crate) network: NetworkAccess,
    files: Arc<SupportFiles>,
    sandbox: Option<Bubblewrap>,
    /// Arguments that go before the agent's command.
    prefix: Vec<String>,
}

/// An agent process that has been told to start.
pub(crate) struct StartedAgent {
    pub process: SupervisedProcess,
    pub sockets: Vec<ServiceListener>,
    /// The port that the agent must listen on, if it is a server.
    pub port: u16,
}

impl Launcher {
    pub fn new(supervisor: &Path, folder: &Path, network: NetworkAccess) -> Result<Self> {
        let files = Arc::new(SupportFiles::new(supervisor, network != NetworkAccess::Isolated)?);
        let (supervisor, folder) = (supervisor.into(), folder.into());
        Ok(Self { supervisor, folder, network, files, sandbox: None, prefix: Vec::new() })
    }

    pub fn with_sandbox(self, sandbox: Bubblewrap) -> Self {
        Self { sandbox: Some(sandbox), ..self }
    }

    pub fn with_mounts(self, mounts: &Mounts) -> Result<Self> {
        Ok(Self { prefix: mounts.prefix(&self.supervisor)?, ..self })
    }

    fn wrap_command(&self, mut command: Vec<String>) -> Vec<String> {
        command.splice(..0, self.prefix.iter().cloned());
        if let Some(sandbox) = &self.sandbox {
            let readable: [&Path; 2] = [&self.files.path(""), &self.supervisor];
            // Share the supervisor's network, which holds Bulwark's listeners.
            let arguments = sandbox.command_line(&command[0], &self.folder, &readable, true);
            command.splice(..1, arguments.iter().map(|word| word.to_string_lossy().into()));
        }
        command
    }

    /// Starts the agent under a supervisor, with `task` on its stdin and `env` added to its environment.
    pub(crate) fn start(&self, target: &Target, task: String, env: &[(&str, &str)]) -> Result<StartedAgent> {
        let agent = &target.agent;
        let AgentProgram::Command(command) = &agent.program else { anyhow::bail!("the agent is no command") };
        let folder = self.folder.join(agent.workdir.as_deref().unwrap_or("."));
        if !folder.is_dir() {
            let message = format!("there is no folder {}", folder.display());
            return Err(agent.origin.key("workdir").error(message).into());
        }
        let services = listener_services(target);
        let isolate = self.network == NetworkAccess::Isolated;
        // Ask for a spare listener, and drop it to get a free port for a server.
        let setup = SupervisorSetup { isolate, listeners: services.len() + 1 };
        let (process, mut listeners) = SupervisedProcess::prepare(&self.supervisor, &folder, &setup)?;
        let free_port = listeners.pop().expect("there is one more").local_addr()?.port();
        let port = agent.server.as_ref().map(|server| server.port.unwrap_or(free_port));
        let sockets: Vec<ServiceListener> = listeners.into_iter().zip(services).collect();

        let mut environment = self.environment(target, &sockets, port)?;
        for (name, value) in env {
            environment.set(&[name], value);
        }
        let command = self.wrap_command(command.iter().map(|word| fill_port(word, port)).collect());
        process.start(&SpawnRequest { command, environment: Vec::from_iter(environment.0), task })?;
        Ok(StartedAgent { process, sockets, port: port.unwrap_or(free_port) })
    }

    /// Builds the agent's environment. `port` is the one that it must listen on, if it is a server.
    pub fn environment(
        &self,
        target: &Target,
        sockets: &[ServiceListener],
        port: Option<u16>,
    ) -> Result<Environment> {
        let mut environment = Environment::inherit(target, self.network, port, std::env::vars_os());
        environment.route_to_proxy(target, self.network, &self.files, sockets)?;
        if let Some(port) = port {
            environment.set(&["PORT"], port.to_string());
        }
        Ok(environment)
    }

    /// Opens a proxy on `sockets`, with the certificate authority that the agent's environment names.
    pub fn proxy<H: ProxyHandler>(&self, handler: &Arc<H>, sockets: &[ServiceListener]) -> Result<Proxy<H>> {
        Proxy::open(handler, sockets, &self.files.authority)
    }

    /// Describes how the agent's process ended. Returns an error if it could not start.
    pub(crate) fn describe_exit(&self, target: &Target, report: ExitReport, log: &[u8]) -> Result<String> {
        let how = match report {
            ExitReport::Exited(code) => format!("the agent exited with code {code}"),
            ExitReport::Signalled(signal) => format!("the agent was killed by signal {signal}"),
            ExitReport::CannotStart(cause) => {
                return Err(target.agent.origin.key("command").error(cause).hint(COMMAND_HINT).into());
            }
        };
        Ok(self.with_error_line(how, log))
    }

    /// Appends the log's last line that names an error. Some runtimes print a stack or a version after it.
    pub(crate) fn with_error_line(&self, how: String, log: &[u8]) -> String {
        let log = String::from_utf8_lossy(log);
        let lines = log.lines().rev().filter(|line| !line.trim().is_empty()).take(30);
        let Some(line) = lines.find_or_first(|line| names_an_error(line)) else {
            return how;
        };
        let has_no_network = SIGNS_OF_NO_NETWORK.iter().any(|sign| log.contains(sign));
        let note = if has_no_network && self.network == NetworkAccess::Isolated { BYPASS_NOTE } else { "" };
        format!("{how}: {}{note}", excerpt(&without_secrets(line), MAX_NOTE_CHARS))
    }
}

/// Whether a line of a log names an error, or starts with an exception's class such as `httpx.ReadTimeout`.
fn names_an_error(line: &str) -> bool {
    let start = line.split(':').next().unwrap_or_default();
    let is_class = !start.contains(' ')
        && start.rsplit_once('.').is_some_and(|(_, name)| name.starts_with(char::is_uppercase));
    !line.starts_with([' ', '\t']) && (is_class || line.contains("Error") || line.contains("Exception"))
}
