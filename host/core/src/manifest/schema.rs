//! `bulwark.toml` and pack files, as they are written. Unknown fields are refused.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::http::Effect;
use crate::limits::Limits;
use crate::reply::Written;
use crate::target::{Api, Network, Tools};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    #[serde(rename = "schema")]
    _schema: Option<IgnoredAny>,
    pub name: String,
    #[serde(default)]
    pub tasks: Vec<Task>,
    pub goal: Option<String>,
    pub agent: Agent,
    pub backend: Option<Backend>,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub services: BTreeMap<String, Service>,
    #[serde(default)]
    pub endpoints: BTreeMap<String, Endpoint>,
    /// Built-in packs, by name.
    #[serde(default)]
    pub packs: Vec<String>,
    /// A fault may be laid over another, so its keys are checked after that.
    #[serde(default)]
    pub faults: Vec<toml::Table>,
    #[serde(default)]
    pub fixes: Vec<Fix>,
    #[serde(default)]
    pub rules: Vec<Rule>,
    pub money_at_risk: Option<Money>,
    pub hand_off: Option<toml::Table>,
    #[serde(default)]
    pub candidates: Vec<Candidate>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pack {
    #[serde(rename = "schema")]
    _schema: Option<IgnoredAny>,
    #[serde(default)]
    pub faults: Vec<toml::Table>,
    #[serde(default)]
    pub candidates: Vec<Candidate>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    pub component: Option<String>,
    pub command: Option<Vec<String>>,
    pub server: Option<Server>,
    pub workdir: Option<String>,
    pub network: Option<Network>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub pass_env: Vec<String>,
    pub source: Option<Vec<String>>,
    #[serde(default)]
    pub editable: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Server {
    pub port: Option<u16>,
    pub ready: Option<toml::Value>,
    pub request: toml::Value,
    pub answer: Option<String>,
    pub reset: Option<toml::Value>,
    #[serde(default)]
    pub linger_ms: u64,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a task is a string, or a list of strings with one for each turn")]
pub enum Task {
    One(String),
    Turns(Vec<String>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Backend {
    pub component: Option<String>,
    #[serde(rename = "use")]
    pub uses: Option<String>,
    #[serde(default)]
    pub with: toml::Table,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub url: Option<String>,
    pub tools: Option<Tools>,
    pub env: Option<String>,
    pub backend: Option<Backend>,
    pub cassettes: Option<String>,
    #[serde(default)]
    pub mask: Mask,
    pub live: Option<Live>,
    #[serde(default)]
    pub ignore: Vec<String>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default)]
pub struct Mask {
    pub times: bool,
    pub uuids: bool,
    pub fields: Vec<String>,
    pub patterns: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Live {
    pub url: Option<String>,
    pub key_env: Option<String>,
    pub key_header: Option<String>,
    pub samples: Option<u64>,
    pub price: Option<Price>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub output: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Endpoint {
    pub service: String,
    pub route: String,
    pub body: Option<toml::Table>,
    pub api: Option<Api>,
    pub effect: Effect,
    pub latency_ms: Option<u64>,
    pub idempotency_header: Option<String>,
    pub reply: Option<Written<toml::Value>>,
}

#[derive(Deserialize, Clone)]
#[serde(untagged, expecting = "expected a name or a list of names")]
pub enum Names {
    One(String),
    Many(Vec<String>),
}

impl From<Names> for Vec<String> {
    fn from(names: Names) -> Self {
        match names {
            Names::One(name) => vec![name],
            Names::Many(names) => names,
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fix {
    pub name: Option<String>,
    #[serde(rename = "use")]
    pub uses: String,
    pub component: Option<String>,
    pub on: Option<Names>,
    #[serde(default)]
    pub with: toml::Table,
}

#[derive(Deserialize, Clone, Default)]
#[serde(deny_unknown_fields)]
pub struct Candidate {
    pub name: Option<String>,
    #[serde(rename = "for")]
    pub faults: Option<Names>,
    #[serde(default)]
    pub first: bool,
    #[serde(rename = "use")]
    pub uses: Option<String>,
    pub component: Option<String>,
    pub on: Option<Names>,
    #[serde(default)]
    pub with: toml::Table,
    #[serde(default)]
    pub replace: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub says: String,
    pub check: Option<String>,
    #[serde(default)]
    pub may_lack: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Money {
    pub formula: String,
    pub per: Option<u64>,
    pub unit: Option<String>,
    pub currency: Option<String>,
}
