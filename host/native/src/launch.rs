//! Starts a native agent: in which folder and network, and with which environment.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::limits::MAX_NOTE_CHARS;
use bulwark_common::text::{clip, one_line};
use bulwark_core::Target;
use bulwark_core::agent_server::PORT_PLACEHOLDER;
use bulwark_core::target::{AgentProgram, Tools};
use bulwark_core::variables::{
    BYPASS_VARIABLES, CA_VARIABLES, INHERITED_VARIABLES, PROXY_VARIABLES, is_proxy_variable,
};
use bulwark_http::proxy::ServiceListener;
use bulwark_redact::{SECRET_STAND_IN, without_secrets};
use hyper_util::client::proxy::matcher::Matcher;

use crate::process::SupervisedProcess;
use crate::supervisor_messages::{ExitReport, SpawnRequest, SupervisorSetup};
use crate::support_files::SupportFiles;
use crate::{Bubblewrap, Mounts, support_files};

pub const RECORDING_VARIABLE: &str = "BULWARK_RECORDING";

/// The variable that gives the proxy's address to the Node hook.
const HOOK_VARIABLE: &str = "BULWARK_PROXY";
const PATH_SEPARATOR: &str = if cfg!(windows) { ";" } else { ":" };
const LOOPBACK: [&str; 3] = ["127.0.0.1", "localhost", "::1"];
const SIGNS_OF_NO_NETWORK: [&str; 6] = [
    "name resolution",
    "Name or service not known",
    "Network is unreachable",
    "ENOTFOUND",
    "EAI_AGAIN",
    "ENETUNREACH",
];

/// What an agent can reach over the network.
#[derive(Clone, Copy, PartialEq)]
pub enum NetworkAccess {
    /// It can reach only Bulwark.
    Isolated,
    /// It can also reach the network, with any client that ignores the proxy.
    Open,
    /// It reaches the real services through the recorder, with the user's environment.
    Recording,
    /// It reaches the real services through the fixes, with the user's environment. Non-HTTP tools run as is.
    Shielded,
}

#[derive(Clone)]
pub struct Launcher {
    /// A program that calls [`supervise`](crate::supervise) when given [`SUPERVISE_COMMAND`](crate::SUPERVISE_COMMAND).
    supervisor: PathBuf,
    /// The folder that holds the agent: the target's own, or a workspace.
    folder: PathBuf,
    pub(crate) network: NetworkAccess,
    pub support_files: Arc<SupportFiles>,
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

/// Lists the listeners that an agent needs: `None` for the proxy, then each service that has an `env`.
pub fn listener_services(target: &Target) -> Vec<Option<usize>> {
    let with_env = (0..target.services.len()).filter(|index| target.services[*index].env.is_some());
    std::iter::once(None).chain(with_env.map(Some)).collect()
}

/// The entries of the user's `NO_PROXY`, without those that would let a declared service get around its fixes.
fn no_proxy_entries(target: &Target, no_proxy: &str) -> BTreeSet<String> {
    let covers = |entry: &str, url: &url::Url| {
        // Clients differ: some match any ending of the host, with or without its port, and some take a range of addresses.
        let (host, ending) =
            (url.host_str().unwrap_or_default(), entry.trim_start_matches(['*', '.']).to_ascii_lowercase());
        let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
        let matcher = Matcher::builder().all("http://proxy.invalid").no(entry).build();
        host.ends_with(&ending)
            || with_port.ends_with(&ending)
            || url.as_str().starts_with(entry)
            || url.as_str().parse().is_ok_and(|uri| matcher.intercept(&uri).is_none())
    };
    let entries = no_proxy.split([',', ' ']).filter(|entry| !entry.is_empty());
    entries
        .filter(|entry| !target.services.iter().any(|service| covers(entry, &service.url)))
        .map(String::from)
        .collect()
}

impl Launcher {
    pub fn new(supervisor: &Path, folder: &Path, network: NetworkAccess) -> Result<Self> {
        let support_files = Arc::new(SupportFiles::new(supervisor, network != NetworkAccess::Isolated)?);
        Ok(Self {
            supervisor: supervisor.into(),
            folder: folder.into(),
            network,
            support_files,
            sandbox: None,
            prefix: Vec::new(),
        })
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
            // Share the supervisor's network, which holds Bulwark's listeners.
            let arguments = sandbox.command_line(
                &command[0],
                &self.folder,
                &[&self.support_files.path(""), &self.supervisor],
                true,
            );
            command.splice(..1, arguments.iter().map(|word| word.to_string_lossy().into()));
        }
        command
    }

    /// Starts the agent under a supervisor, with `task` on its stdin and `extra` added to its environment.
    pub(crate) fn start(
        &self,
        target: &Target,
        task: String,
        extra: &[(&str, String)],
    ) -> Result<StartedAgent> {
        let (agent, folder) =
            (&target.agent, self.folder.join(target.agent.workdir.as_deref().unwrap_or(".")));
        let AgentProgram::Command(command) = &agent.program else { anyhow::bail!("the agent is no command") };
        if !folder.is_dir() {
            return Err(agent
                .origin
                .key("workdir")
                .error(format!("there is no folder {}", folder.display()))
                .into());
        }
        let services = listener_services(target);
        // Ask for a spare listener, and drop it to get a free port for a server.
        let setup = SupervisorSetup {
            isolate: self.network == NetworkAccess::Isolated,
            listeners: services.len() + 1,
        };
        let (process, mut listeners) = SupervisedProcess::prepare(&self.supervisor, &folder, &setup)?;
        let free_port = listeners.pop().expect("there is one more").local_addr()?.port();
        let port = agent.server.as_ref().and_then(|server| server.port).unwrap_or(free_port);
        let sockets: Vec<ServiceListener> = listeners.into_iter().zip(services).collect();

        let fill = |text: &String| match agent.server {
            Some(_) => text.replace(PORT_PLACEHOLDER, &port.to_string()),
            None => text.clone(),
        };
        let mut environment = self.environment(target, &sockets, fill)?;
        environment.extend(extra.iter().map(|(name, value)| (name.into(), value.into())));
        environment.extend(agent.server.as_ref().map(|_| ("PORT".into(), port.to_string().into())));
        let environment = environment.into_iter().collect();
        process.start(&SpawnRequest {
            command: self.wrap_command(command.iter().map(fill).collect()),
            environment,
            task,
        })?;
        Ok(StartedAgent { process, sockets, port })
    }

    pub fn environment(
        &self,
        target: &Target,
        sockets: &[ServiceListener],
        fill: impl Fn(&String) -> String,
    ) -> Result<BTreeMap<OsString, OsString>> {
        let (agent, is_recording) = (&target.agent, self.network == NetworkAccess::Recording);
        let is_shielded = self.network == NetworkAccess::Shielded;
        let is_real = is_recording || is_shielded;
        let set = agent.env.iter().filter(|(_, value)| !(is_real && value.contains(SECRET_STAND_IN)));
        let set = set.map(|(name, value)| (OsString::from(name), OsString::from(fill(value))));
        let inherited = std::env::vars_os().filter(|(name, _)| {
            let is_named = INHERITED_VARIABLES.iter().any(|usual| name == usual)
                || agent.pass_env.iter().any(|passed| *name == **passed);
            (is_real || is_named) && !is_proxy_variable(&name.to_string_lossy())
        });
        let mut variables: BTreeMap<_, _> = match is_real {
            true => set.chain(inherited).collect(),
            false => inherited.chain(set).collect(),
        };
        let mut prepend = |name: &str, ours: &OsStr, separator: &str| {
            let theirs = variables.remove(OsStr::new(name)).filter(|theirs| !theirs.is_empty());
            variables.insert(
                name.into(),
                theirs.map_or(ours.into(), |theirs| [ours, &theirs].join(OsStr::new(separator))),
            );
        };
        let proxy = sockets[0].0.local_addr()?;
        if !is_shielded {
            prepend(
                "PATH",
                self.support_files.path(&crate::mcp::path_marker(proxy.port(), is_recording)).as_os_str(),
                ":",
            );
        }
        prepend("PATH", self.support_files.path(support_files::BIN_FOLDER).as_os_str(), PATH_SEPARATOR);
        prepend(
            "PYTHONPATH",
            self.support_files.path(support_files::PYTHON_HOOKS).as_os_str(),
            PATH_SEPARATOR,
        );
        prepend(
            "NODE_OPTIONS",
            format!("--require {:?}", self.support_files.path(support_files::NODE_HOOK)).as_ref(),
            " ",
        );

        let is_local = |host: &str| LOOPBACK.contains(&host.trim_matches(['[', ']']));
        let serves_locally =
            target.services.iter().any(|service| service.url.host_str().is_some_and(is_local));
        let mut bypass =
            if is_recording || serves_locally { Vec::new() } else { LOOPBACK.map(String::from).into() };
        if is_shielded {
            let own = BYPASS_VARIABLES.iter().filter_map(|name| std::env::var(name).ok());
            bypass.extend(no_proxy_entries(target, &own.collect::<Vec<_>>().join(",")));
        }
        let bypass = bypass.join(",");
        let mut put =
            |name: &str, value: &dyn AsRef<OsStr>| drop(variables.insert(name.into(), value.as_ref().into()));
        PROXY_VARIABLES.iter().for_each(|name| put(name, &format!("http://{proxy}")));
        BYPASS_VARIABLES.iter().for_each(|name| put(name, &bypass));
        CA_VARIABLES.iter().for_each(|name| put(name, &self.support_files.path(support_files::CA_FILE)));
        put("NODE_USE_ENV_PROXY", &"1");
        put(HOOK_VARIABLE, &proxy.to_string());
        if !is_shielded {
            put(Tools::VARIABLE, &proxy.to_string());
        }
        if is_recording {
            put(RECORDING_VARIABLE, &"1");
        }
        for (socket, index) in sockets {
            let Some(service) = index.map(|index| &target.services[index]) else { continue };
            let url = service.base_url(&format!("http://{}", socket.local_addr()?));
            service.env.iter().for_each(|name| put(name, &url));
        }
        Ok(variables)
    }

    /// Describes how the agent's process ended. Returns an error if it could not start.
    pub(crate) fn describe_exit(
        &self,
        target: &Target,
        report: ExitReport,
        log: &[u8],
    ) -> Result<String, InputError> {
        let how = match report {
            ExitReport::Exited(code) => format!("the agent exited with code {code}"),
            ExitReport::Signalled(signal) => format!("the agent was killed by signal {signal}"),
            ExitReport::CannotStart(cause) => {
                let error = target.agent.origin.key("command").error(cause);
                return Err(error.hint(
                    "the command is a list: the program, then each argument; it runs in the target's folder",
                ));
            }
        };
        Ok(self.with_error_line(how, log))
    }

    /// Appends the log's last line that names an error. Some runtimes print a stack or a version after it.
    pub(crate) fn with_error_line(&self, how: String, log: &[u8]) -> String {
        let log = String::from_utf8_lossy(log);
        let mut lines = log.lines().rev().filter(|line| !line.trim().is_empty()).take(30);
        let names_an_error = |line: &&str| {
            // Look for an exception's class name, such as `httpx.ReadTimeout`.
            let class = line
                .split(':')
                .next()
                .filter(|start| !start.contains(' '))
                .and_then(|start| start.rsplit_once('.'));
            let is_class = class.is_some_and(|(_, name)| name.starts_with(char::is_uppercase));
            !line.starts_with([' ', '\t'])
                && (is_class || line.contains("Error") || line.contains("Exception"))
        };
        let Some(line) = lines.clone().find(names_an_error).or_else(|| lines.next()) else { return how };
        let bypassed_proxy = self.network == NetworkAccess::Isolated
            && SIGNS_OF_NO_NETWORK.iter().any(|sign| log.contains(sign));
        let why = if bypassed_proxy {
            " (a client in it ignores HTTPS_PROXY, and a trial has no other network)"
        } else {
            ""
        };
        format!("{how}: {}{why}", clip(&one_line(&without_secrets(line)), MAX_NOTE_CHARS))
    }
}

/// Makes a random conversation id. It is shaped as a UUID, which most servers accept.
pub(crate) fn conversation_id() -> String {
    let hex = format!("{:032x}", bulwark_http::authority::random());
    format!("{}-{}-4{}-a{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}
