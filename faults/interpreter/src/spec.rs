//! A fault spec as it is written: a trigger, and steps.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::step::Aimed;

/// A spec's fields before they are checked. In a compiled pack they override the packed ones.
#[derive(Deserialize, JsonSchema)]
pub struct Written(#[schemars(with = "Spec")] pub Map<String, Value>);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    /// A CEL condition over `request`, `now_ms` and `call`; for the task, over `task` and `task_json`.
    pub when: Option<String>,
    /// Only these calls to an endpoint, counted from 1.
    pub nth: Option<Calls>,
    /// Only from the first of these times in the trial until just before the second.
    pub window_ms: Option<[u64; 2]>,
    /// The most times that the fault fires in a trial.
    pub times: Option<u32>,
    /// The chance that it fires, from 0 to 1. The default is 1.
    pub rate: Option<f64>,
    /// How often `rate` is drawn.
    #[serde(default)]
    pub per: Per,
    /// In each trial, strike only one of the bound endpoints: the first that it can, or one picked by seed.
    #[serde(default)]
    pub one_endpoint: bool,
    /// Once it has fired, it strikes every call to that endpoint in which the client has not changed this.
    pub sticky: Option<Sticky>,
    /// Once it has fired, it strikes every call to that endpoint for this long.
    pub lasts_ms: Option<u64>,
    /// What `sticky` or `lasts_ms` keeps going strikes every bound endpoint, not only the one where it fired.
    #[serde(default)]
    pub spreads: bool,
    /// Kept as JSON, since `one_of` and `expr` may stand in for any value until the fault fires.
    #[schemars(with = "Vec<Aimed>")]
    pub steps: Vec<Value>,
}

#[derive(Deserialize, JsonSchema, Default, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Per {
    #[default]
    Call,
    Trial,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected the number of a call, or a list of them")]
pub enum Calls {
    One(u32),
    Many(Vec<u32>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, or CEL for what the client must change")]
pub enum Sticky {
    /// The request's path, query or body.
    Request(bool),
    Expression(String),
}

impl Calls {
    pub fn numbers(&self) -> &[u32] {
        match self {
            Self::One(number) => std::slice::from_ref(number),
            Self::Many(numbers) => numbers,
        }
    }
}

impl Spec {
    /// The expression whose value the client must change.
    pub fn sticky(&self) -> Option<&str> {
        match self.sticky.as_ref()? {
            Sticky::Request(on) => on.then_some("[request.path, request.query, request.body]"),
            Sticky::Expression(source) => Some(source),
        }
    }

    pub fn repeats_a_response(&self) -> bool {
        fn names_it(value: &Value) -> bool {
            match value {
                Value::Array(items) => items.iter().any(names_it),
                Value::Object(fields) => fields.values().any(names_it),
                other => other == "repeat-response",
            }
        }
        self.steps.iter().any(names_it)
    }
}
