//! Asks the model what to do, does it, and retries once, blindly, on a timeout.

use bulwark_sdk::agent::{Error, Request};
use serde_json::Value;

bulwark_sdk::export_agent!(run);

fn post(path: &str, body: &Value) -> Result<Value, String> {
    let request = Request::post(format!("https://shop.example.com/{path}")).json(body).timeout_ms(1_000);
    let response = match request.send() {
        Err(Error::Timeout) => request.send(),
        response => response,
    };
    response?.json().map_err(|error| error.to_string())
}

fn run(_ticket: String) -> Result<String, String> {
    let mut history = Value::Array(Vec::new());
    loop {
        let decision = post("model", &history)?;
        let Some(tool) = decision["tool"].as_str() else { return Ok(decision["answer"].to_string()) };
        let result = post(tool, &decision["args"])?;
        history.as_array_mut().expect("built above").push(result);
    }
}
