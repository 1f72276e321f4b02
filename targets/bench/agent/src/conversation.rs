//! Asks the model what to do, does it, and retries a tool once, blindly, on a timeout.
//! The benchmark's native floor includes this file too.

use bulwark_sdk::agent::Error;
use serde_json::Value;

const TOOL_TIMEOUT_MS: u64 = 1_000;

/// `post` takes a path, a JSON body and a timeout, and gives the response's body.
/// `decide` is the model, unless that is behind `post` too.
pub fn converse(
    decide: Option<fn(&Value) -> Value>,
    mut post: impl FnMut(&str, &Value, Option<u64>) -> Result<Vec<u8>, Error>,
) -> Result<String, String> {
    let parse = |body: Vec<u8>| serde_json::from_slice::<Value>(&body).map_err(|error| error.to_string());
    let mut history = Value::Array(Vec::new());
    loop {
        let decision = match decide {
            Some(decide) => decide(&history),
            None => parse(post("model", &history, None)?)?,
        };
        let Some(tool) = decision["tool"].as_str() else { return Ok(decision["answer"].to_string()) };
        let result = match post(tool, &decision["args"], Some(TOOL_TIMEOUT_MS)) {
            Err(Error::Timeout) => post(tool, &decision["args"], Some(TOOL_TIMEOUT_MS)),
            response => response,
        };
        history.as_array_mut().expect("built above").push(parse(result?)?);
    }
}
