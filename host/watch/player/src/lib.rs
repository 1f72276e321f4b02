//! The agent of an incident's target: it asks for a script of recorded calls, and makes each.

use bulwark_sdk::agent::Request;
use serde_json::{Value, json};

const BASE: &str = "https://incident.invalid";

bulwark_sdk::export_agent!(run);

/// Answers with the calls that were refused.
fn run(_task: String) -> Result<String, String> {
    let script = Request::post(format!("{BASE}/script")).json(&json!({"version": "control"})).send()?;
    let script: Vec<Value> =
        script.json().map_err(|error| format!("the script is no list of calls: {error}"))?;
    let mut refused = Vec::new();
    for call in &script {
        let path = call["path"].as_str().ok_or("a call of the script has no path")?;
        if !Request::post(format!("{BASE}{path}")).json(&call["json"]).send()?.is_success() {
            refused.push(path);
        }
    }
    Ok(json!({"refused": refused}).to_string())
}
