//! A target, loaded and checked: an agent, its backend, endpoints, faults and rules.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use bulwark_common::InputError;
use bulwark_common::error::is_similar;
use bulwark_common::files::Files;
use bulwark_common::http::Effect;
use bulwark_common::limits::{Limits, MAX_COMPONENT_BYTES};
use bulwark_common::seed::Digest;
use bulwark_common::source::{Origin, SourceFile};
use bulwark_expr::Expression;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::agent_server::AgentServer;
use crate::cassette::Cassette;
use crate::fault::{DefinedIn, Fault, Selected};
use crate::live::LiveModelConfig;
use crate::matching::RequestMatcher;
use crate::reply::EndpointReply;
use crate::route::{Route, strip_base};

pub const MANIFEST: &str = "bulwark.toml";
pub const PROOF_FILE: &str = "bulwark-proof.json";
pub const BASELINE_FILE: &str = "resilience-baseline.json";
pub const REGRESSIONS_FOLDER: &str = "regressions";
pub const AUDIT_CONTEXT_FILE: &str = "audit.toml";

pub struct Target {
    pub name: String,
    pub files: Files,
    pub manifest: Arc<SourceFile>,
    /// The tasks, each as a list of turns. Most have one turn.
    pub tasks: Vec<Vec<String>>,
    pub agent: AgentConfig,
    pub backend: Option<BackendConfig>,
    pub limits: Limits,
    pub services: Vec<Service>,
    pub endpoints: Vec<Endpoint>,
    /// Every fault that can be named: the manifest's, then its packs', then the built-in ones.
    pub faults: Vec<Fault>,
    pub packs: Vec<Pack>,
    /// The fixes, in order. The first is nearest the agent.
    pub fixes: Vec<Layer>,
    pub rules: Vec<Rule>,
    /// The goal of every task. Without it or a task's own goal, the goal is that the agent answers.
    pub goal: Option<Check>,
    pub task_goals: Vec<TaskGoal>,
    pub money: Option<MoneyFormula>,
    /// The `hand-off` fix, configured for this target.
    pub hand_off: Option<Layer>,
    pub candidates: Vec<Candidate>,
}

pub struct AgentConfig {
    pub program: AgentProgram,
    /// The arguments of a component that is a plain WASI program.
    pub args: Vec<String>,
    /// The folder in the target that a component may read.
    pub files: Option<String>,
    /// How to drive the agent, if its command starts a server.
    pub server: Option<AgentServer>,
    /// The command that the gate builds each side with, if there is one.
    pub build: Vec<String>,
    /// The folder that a command runs in, relative to the target's.
    pub workdir: Option<String>,
    pub network: Option<Network>,
    pub env: BTreeMap<String, String>,
    /// Variables that a native agent inherits, beyond the usual few.
    pub pass_env: Vec<String>,
    /// The paths to search for the agent's calls in its source code.
    pub source: Vec<String>,
    /// The files and folders that a proposal may change.
    pub editable: Vec<String>,
    pub origin: Origin,
}

/// Whether a native agent can reach anything but Bulwark. By default it is isolated where the system can do that.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Network {
    /// Where the system cannot, it runs only with the user's consent.
    Isolated,
    Open,
}

pub enum AgentProgram {
    Component(String),
    Command(Vec<String>),
}

#[derive(Clone)]
pub struct BackendConfig {
    /// The component's file, or the name of a built-in backend.
    pub component: String,
    pub is_built_in: bool,
    pub config: Value,
    pub origin: Origin,
}

#[derive(Clone)]
pub struct Service {
    pub name: String,
    pub url: url::Url,
    pub env: Option<String>,
    pub backend: Option<BackendConfig>,
    pub cassette: Option<Cassette>,
    /// The file or folder that the cassette was loaded from.
    pub cassette_path: Option<String>,
    pub matcher: Arc<RequestMatcher>,
    pub live: Option<LiveModelConfig>,
    /// Routes that are no part of a trial, such as those of telemetry.
    pub ignored: Vec<Route>,
}

/// Tools that are not HTTP. They reach a trial as requests to a host that can never resolve.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Tools {
    /// A stdio server behind `bulwark mcp`.
    Mcp,
    Functions,
}

impl Tools {
    /// The environment variable that tells the wrappers of function tools how to reach Bulwark.
    pub const VARIABLE: &str = "BULWARK_TOOLS";
    pub const MCP_DOMAIN: &str = ".mcp.invalid";
    pub const FUNCTIONS_HOST: &str = "functions.invalid";

    pub fn host(self, service: &str) -> String {
        match self {
            Self::Mcp => format!("{}{}", bulwark_common::text::slug(service), Self::MCP_DOMAIN),
            Self::Functions => Self::FUNCTIONS_HOST.into(),
        }
    }
}

impl Service {
    /// Whether the service stands for [`Tools`] that are not HTTP.
    pub fn is_tools(&self) -> bool {
        self.url
            .host_str()
            .is_some_and(|host| host == Tools::FUNCTIONS_HOST || host.ends_with(Tools::MCP_DOMAIN))
    }

    /// The URL's path, with no slash at its end.
    pub fn base_path(&self) -> &str {
        self.url.path().trim_end_matches('/')
    }

    /// The base URL that an agent is given, when the service is reached at `origin`.
    pub fn base_url(&self, origin: &str) -> String {
        format!("{origin}{}", if self.base_path().is_empty() { "" } else { self.url.path() })
    }
}

/// A wire protocol that some packs are written for.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    ChatCompletions,
    Responses,
    Messages,
    Mcp,
}

#[derive(Clone)]
pub struct Endpoint {
    pub name: String,
    /// An index into the target's services.
    pub service: usize,
    pub route: Route,
    /// Fields that a request's body must hold. Null if any body will do.
    pub body: Value,
    pub api: Option<Api>,
    pub effect: Effect,
    pub latency_ms: u64,
    /// The header by which the service recognises a repeated request, in lower case.
    pub idempotency_header: Option<String>,
    pub reply: Option<EndpointReply>,
}

/// A layer as a manifest configures it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layer {
    /// The name that reports use. By default, the value of `use`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(rename = "use")]
    pub uses: String,
    /// The file that holds it, unless it is built in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub component: Option<String>,
    /// What the layer is bound to: endpoints, effects, `any` or `task`.
    pub on: Vec<String>,
    pub with: Value,
    #[serde(skip)]
    pub origin: Option<LayerOrigin>,
}

#[derive(Debug, Clone)]
pub struct LayerOrigin {
    pub table: Origin,
    pub config: Origin,
}

impl PartialEq for Layer {
    fn eq(&self, other: &Self) -> bool {
        (&self.uses, &self.component, &self.on, &self.with)
            == (&other.uses, &other.component, &other.on, &other.with)
    }
}

impl Layer {
    /// Whether this is the built-in layer called `name`.
    pub fn is_built_in(&self, name: &str) -> bool {
        self.component.is_none() && self.uses == name
    }

    /// Whether the layer might refuse requests to this endpoint, and so must never be bypassed.
    /// A component does not say, so it counts as a guard of every write that it is bound to.
    pub fn may_guard(&self, endpoint: &Endpoint) -> bool {
        self.is_built_in("guard") || (self.component.is_some() && endpoint.effect == Effect::Write)
    }

    /// Makes a built-in layer.
    pub fn new(uses: &str, on: Vec<String>, with: Value) -> Self {
        Self { name: None, uses: uses.into(), component: None, on, with, origin: None }
    }

    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.uses)
    }

    pub fn on_task(&self) -> bool {
        self.on.iter().any(|on| on == "task")
    }

    pub fn is_bound_to(&self, endpoint: &Endpoint) -> bool {
        self.on.iter().any(|on| on == "any" || on == endpoint.effect.name() || *on == endpoint.name)
    }

    /// Makes an error that points at one of the layer's keys in the manifest.
    pub fn error(&self, key: &str, message: &str) -> InputError {
        self.origin
            .as_ref()
            .map_or_else(|| InputError::new(message), |origin| origin.table.key(key).error(message))
    }

    /// Makes an error that points at a JSON Pointer into the layer's configuration.
    pub fn config_error(&self, pointer: &str, message: &str) -> InputError {
        match &self.origin {
            Some(origin) => origin.config.below(pointer).error(message),
            None => InputError::new(format!("`{}` at `with{pointer}`: {message}", self.label())),
        }
    }
}

/// A pack or a playbook that is not built in.
pub struct Pack {
    /// Its path in the target. For a file from elsewhere, the path that it would have there.
    pub file: String,
    /// Where `--pack` found it, unless it is the target's own.
    pub external_path: Option<PathBuf>,
    pub bytes: Arc<[u8]>,
}

impl Pack {
    pub fn is_component(&self) -> bool {
        self.file.to_lowercase().ends_with(".wasm")
    }
}

/// An expression from the manifest.
#[derive(Clone)]
pub struct Check {
    pub source: String,
    pub expression: Expression,
    pub origin: Origin,
}

/// What one task must get done, beyond the target's `goal`.
#[derive(Clone)]
pub struct TaskGoal {
    /// The task's turns.
    pub task: Vec<String>,
    pub check: Check,
}

/// Who wrote a rule's check.
#[derive(Debug, Clone, PartialEq)]
pub enum CheckAuthor {
    User,
    Pattern(&'static str),
    Model(String),
    /// The rule has no check yet. It holds in every trial, so only the rule compiler loads such a target.
    Pending,
}

#[derive(Clone)]
pub struct Rule {
    pub says: String,
    pub check: Check,
    pub author: CheckAuthor,
    /// Fields that the check reads, and that are allowed to be absent from every trial.
    pub may_lack: Vec<String>,
}

#[derive(Clone)]
pub struct MoneyFormula {
    /// The expression that gives the cost of one trial.
    pub formula: Check,
    pub per: u64,
    pub unit: String,
    pub currency: String,
}

/// A fix that the target offers to Blue.
pub struct Candidate {
    pub name: String,
    pub provenance: DefinedIn,
    /// Whether it is tried before the built-in playbook.
    pub first: bool,
    /// The faults to try it on; any, if empty.
    pub faults: Vec<String>,
    pub fix: Option<Layer>,
    /// New contents for files, by path.
    pub edits: BTreeMap<String, String>,
}

impl Target {
    /// Hashes the manifest, together with the model-written checks in its lock file.
    pub fn digest(&self) -> Digest {
        let locked = self.rules.iter().filter(|rule| matches!(rule.author, CheckAuthor::Model(_)));
        Digest::of(locked.fold(self.manifest.text.clone(), |text, rule| text + "\n" + &rule.check.source))
    }

    /// Whether the agent is a Wasm component, and not a command.
    pub fn is_component(&self) -> bool {
        matches!(self.agent.program, AgentProgram::Component(_))
    }

    /// Whether a trial's clock jumps when everything waits, so that a wait takes no real time.
    pub fn has_virtual_time(&self) -> bool {
        self.is_component()
    }

    /// Whether a seed always gives the same trace, so that trials have digests and one run of a seed is enough.
    pub fn is_repeatable(&self) -> bool {
        self.is_component()
    }

    /// Whether a trial costs so little that a run can afford thousands.
    pub fn has_cheap_trials(&self) -> bool {
        self.is_component()
    }

    /// Whether the agent can reach only the target's own files, and none of the user's variables or network.
    pub fn is_sandboxed(&self) -> bool {
        self.is_component()
    }

    /// Picks a count by the cost of this target's trials.
    pub fn by_trial_cost<T>(&self, if_cheap: T, if_costly: T) -> T {
        if self.has_cheap_trials() { if_cheap } else { if_costly }
    }

    pub fn has_goal(&self) -> bool {
        self.goal.is_some() || !self.task_goals.is_empty()
    }

    /// Whether the fault or part with this name is marked as one that no agent can recover from.
    pub fn is_permanent(&self, name: &str) -> bool {
        self.faults.iter().flat_map(|fault| &fault.parts).any(|part| part.permanent && part.name == name)
    }

    pub fn has_live_model(&self) -> bool {
        self.services.iter().any(|service| service.live.is_some())
    }

    pub fn fault(&self, name: &str) -> Result<&Fault, InputError> {
        self.faults.iter().find(|fault| fault.name == name).ok_or_else(|| {
            let error = InputError::new(format!("{} has no fault called `{name}`", self.manifest.name));
            let nameable = self
                .faults
                .iter()
                .filter(|fault| fault.selected != Selected::ByName || is_similar(name, &fault.name));
            error.suggest(name, nameable.map(|fault| &fault.name))
        })
    }

    /// Whether the fault of this name is in a pack that `--pack` named.
    pub fn is_from_external_pack(&self, fault: &str) -> bool {
        self.fault(fault).is_ok_and(|fault| matches!(fault.defined_in, DefinedIn::Pack(index) if self.packs[index].external_path.is_some()))
    }

    /// Reads a component's bytes from a pack, or else from the target's folder.
    pub fn component(&self, file: &str) -> std::io::Result<Arc<[u8]>> {
        let pack = self.packs.iter().find(|pack| pack.file == file);
        pack.map_or_else(
            || Ok(self.files.read(file, MAX_COMPONENT_BYTES)?.into()),
            |pack| Ok(pack.bytes.clone()),
        )
    }

    /// Describes where something was defined: "bulwark.toml", "built-in http", or a pack's path.
    pub fn describe_source(&self, provenance: &DefinedIn) -> String {
        match provenance {
            DefinedIn::Manifest => MANIFEST.into(),
            DefinedIn::BuiltIn(pack) => format!("built-in {pack}"),
            DefinedIn::Pack(index) => {
                let pack = &self.packs[*index];
                pack.external_path.as_ref().map_or(pack.file.clone(), |path| path.display().to_string())
            }
        }
    }

    /// Returns an endpoint's path with its service's base path in front, and its parameters left in place.
    pub fn full_path(&self, endpoint: &Endpoint) -> String {
        let (base, path) = (self.services[endpoint.service].base_path(), &endpoint.route.path);
        format!("{base}{}", strip_base(path, base).unwrap_or(path))
    }
}
