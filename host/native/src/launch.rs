//! Where a native agent runs, and what it may reach.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bulwark_core::Target;
use bulwark_core::signature::MADE_UP_SECRET;
use bulwark_core::target::{AgentProgram, Socket};
use bulwark_http::{Proxy, ProxyHandler, ServiceListener};
use bulwark_sandbox::{Isolation, Mounts, PrivateFolders, Settings};

use crate::environment::{Environment, NetworkAccess};
use crate::support_files::SupportFiles;

/// Whether a patch that a model wrote may run outside Wasm, and how it is then isolated.
#[derive(Clone, Copy, Default)]
pub enum ModelCodePolicy {
    #[default]
    Refused,
    Allowed(Isolation),
}

#[derive(Clone)]
pub struct Launcher {
    /// Bulwark's own program, which supervises a sandbox and wraps MCP servers.
    pub(crate) supervisor: PathBuf,
    /// The folder that holds the agent: the target's own, or a workspace.
    folder: PathBuf,
    pub(crate) network: NetworkAccess,
    pub(crate) files: Arc<SupportFiles>,
    pub isolation: Isolation,
    /// The folders that the agent sees in place of others, such as a checkout for the working tree.
    pub mounts: Option<Mounts>,
    /// Whether a model wrote some of the agent, which then cannot read the user's files either.
    pub has_model_code: bool,
}

pub fn command_of(target: &Target) -> &[String] {
    match &target.agent.program {
        AgentProgram::Command(command) => command,
        AgentProgram::Component(_) => unreachable!("only a command is launched"),
    }
}

impl Launcher {
    pub fn new(supervisor: &Path, folder: &Path, network: NetworkAccess) -> Result<Self> {
        let files = Arc::new(SupportFiles::new(supervisor, network != NetworkAccess::Isolated)?);
        let (supervisor, folder, isolation) = (supervisor.into(), folder.into(), Isolation::default());
        Ok(Self { supervisor, folder, network, files, isolation, mounts: None, has_model_code: false })
    }

    /// Describes the agent's sandbox, without its ports.
    pub(crate) fn settings(&self, target: &Target) -> Result<Settings> {
        let (agent, folder) = (&target.agent, self.folder.canonicalize()?);
        let named = folder.join(agent.workdir.as_deref().unwrap_or("."));
        let Some(workdir) = named.canonicalize().ok().filter(|workdir| workdir.is_dir()) else {
            return Err(agent
                .origin
                .key("workdir")
                .error(format!("there is no folder {}", named.display()))
                .hint("`workdir` is a path from the target's folder")
                .into());
        };
        let (mut kept, mut sockets) = (Vec::new(), Vec::new());
        for (index, name) in agent.keep.iter().enumerate() {
            let made =
                std::fs::create_dir_all(folder.join(name)).and_then(|()| folder.join(name).canonicalize());
            let origin = agent.origin.key("keep").key(index);
            kept.push(made.map_err(|error| origin.error(format!("cannot make this folder: {error}")))?);
        }
        for (index, socket) in agent.sockets.iter().enumerate() {
            if let Socket::Unix(path) = socket {
                let (found, origin) =
                    (folder.join(path).canonicalize(), agent.origin.key("sockets").key(index));
                sockets.push(found.map_err(|error| {
                    origin
                        .error(format!("cannot find this socket: {error}"))
                        .hint("start the service that listens on it, or correct the path")
                })?);
            }
        }
        let readable: [&Path; 3] = [&folder, &self.files.path(""), &self.supervisor];
        let private =
            self.has_model_code.then(|| PrivateFolders::hiding_all_but(&command_of(target)[0], &readable));
        Ok(Settings {
            isolation: self.isolation,
            is_network_open: self.network != NetworkAccess::Isolated,
            private: private.unwrap_or_default(),
            mounts: self.mounts.clone(),
            ports: Vec::new(),
            folder,
            workdir,
            kept,
            sockets,
        })
    }

    /// Builds the agent's environment. `port` is the one that it must listen on, if it is a server.
    pub fn environment(
        &self,
        target: &Target,
        sockets: &[ServiceListener],
        port: Option<u16>,
    ) -> Environment {
        let mut environment = Environment::inherit(target, self.network, port, std::env::vars_os());
        environment.route_to_proxy(target, self.network, &self.files, sockets);
        if let Some(port) = port {
            environment.set(&["PORT"], port.to_string());
        }
        // Bulwark is the only sender outside production, so any secret will do if the agent has the same.
        let signatures = target.agent.server.iter().flat_map(|server| server.signatures());
        for signature in signatures.filter(|_| self.network != NetworkAccess::Shielded) {
            let secret = environment.0.entry(signature.secret_env.as_str().into()).or_default();
            if !signature.takes(&secret.to_string_lossy()) {
                *secret = MADE_UP_SECRET.into();
            }
        }
        environment
    }

    /// Opens a proxy on `sockets`, with the certificate authority that the agent's environment names.
    pub fn proxy<H: ProxyHandler>(&self, handler: &Arc<H>, sockets: &[ServiceListener]) -> Result<Proxy<H>> {
        Proxy::open(handler, sockets, &self.files.authority)
    }
}
