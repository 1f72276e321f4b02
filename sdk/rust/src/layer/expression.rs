//! CEL, evaluated by the host with the functions and limits that rules have.

use serde_json::Value as Json;

use crate::ConfigError;
use crate::bindings::layer::bulwark::plugin::expression;
pub use crate::bindings::layer::bulwark::plugin::expression::{Call, Value};

/// The values that an expression can see. A name `a.b` is the field `b` of the map `a`.
pub type Variables = Vec<(String, Value)>;

/// Checks the expression at `pointer` in the configuration, which may use only `variables`.
/// Returns what it reads, such as `task` or `seen.lookup`.
pub fn check(source: &str, variables: &[&str], pointer: &str) -> Result<Vec<String>, ConfigError> {
    let variables: Vec<String> = variables.iter().map(ToString::to_string).collect();
    expression::check(source, &variables).map_err(|message| ConfigError::at(pointer, message))
}

/// Evaluates an expression.
pub fn evaluate(source: &str, variables: &[(String, Value)]) -> Result<Json, String> {
    serde_json::from_str(&expression::evaluate(source, variables)?).map_err(|error| error.to_string())
}

/// Evaluates a condition. Anything but true or false is an error.
pub fn holds(source: &str, variables: &[(String, Value)]) -> Result<bool, String> {
    let value = evaluate(source, variables)?;
    value.as_bool().ok_or_else(|| format!("it gives {value}, not true or false"))
}

/// A variable that holds a JSON value.
pub fn json(name: &str, value: impl Into<Json>) -> (String, Value) {
    (name.into(), Value::Json(value.into().to_string()))
}

/// `task` and `task_json`, as rules see them.
pub fn task(task: &str) -> Variables {
    vec![json("task", task), json("task_json", serde_json::from_str(task).unwrap_or(Json::Null))]
}
