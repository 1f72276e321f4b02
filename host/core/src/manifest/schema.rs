//! `bulwark.toml` and pack files, as they are written. Unknown fields are refused.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::http::Effect;
use crate::limits::Limits;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    #[serde(rename = "schema")]
    _schema: Option<IgnoredAny>,
    pub name: String,
    #[serde(default)]
    pub tasks: Vec<String>,
    pub goal: Option<String>,
    pub agent: Agent,
    pub backend: Option<Backend>,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub services: BTreeMap<String, Service>,
    #[serde(default)]
    pub endpoints: BTreeMap<String, Endpoint>,
    #[serde(default)]
    pub faults: Vec<Fault>,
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
    pub faults: Vec<Fault>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    pub component: Option<String>,
    pub command: Option<Vec<String>>,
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
pub struct Backend {
    pub component: String,
    #[serde(default)]
    pub with: toml::Table,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub url: String,
    pub env: Option<String>,
    pub backend: Option<Backend>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Endpoint {
    pub service: String,
    pub route: String,
    pub effect: Effect,
    pub latency_ms: Option<u64>,
    pub idempotency_header: Option<String>,
    pub reply: Option<Reply>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reply {
    pub status: Option<u16>,
    #[serde(default)]
    pub headers: toml::Table,
    pub json: Option<toml::Value>,
    pub body: Option<String>,
    pub sse: Option<Vec<String>>,
    pub event_gap_ms: Option<u64>,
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

/// The fault interpreter checks the trigger and the steps, so here they are any TOML.
#[derive(Deserialize, Clone)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    pub name: Option<String>,
    pub about: Option<String>,
    #[serde(rename = "use")]
    pub uses: Option<String>,
    pub component: Option<String>,
    pub with: Option<toml::Table>,
    pub on: Option<Names>,
    pub when: Option<toml::Value>,
    pub times: Option<toml::Value>,
    pub rate: Option<toml::Value>,
    pub per: Option<toml::Value>,
    pub one_endpoint: Option<toml::Value>,
    pub steps: Option<toml::Value>,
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Candidate {
    pub name: Option<String>,
    #[serde(rename = "for")]
    pub faults: Option<Names>,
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
    pub check: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Money {
    pub formula: String,
    pub per: Option<u64>,
    pub unit: Option<String>,
    pub currency: Option<String>,
}
