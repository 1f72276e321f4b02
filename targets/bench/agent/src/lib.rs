//! Asks the model what to do, does it, and retries a tool once, blindly, on a timeout.

mod model;

use bulwark_sdk::agent::{Error, Request, Response, env};
use serde_json::Value;

bulwark_sdk::export_agent!(run);

fn post(path: &str, body: &Value) -> Request {
    Request::post(format!("https://shop.example.com/{path}")).json(body)
}

fn call_tool(request: Request) -> Result<Response, Error> {
    let request = request.timeout_ms(1_000);
    match request.send() {
        Err(Error::Timeout) => request.send(),
        response => response,
    }
}

fn parse(response: Response) -> Result<Value, String> {
    response.json().map_err(|error| error.to_string())
}

fn run(_ticket: String) -> Result<String, String> {
    // The peers call their model as a plain function, so the benchmark measures that too.
    let model_is_local = env("LOCAL_MODEL").is_some();
    let mut history = Value::Array(Vec::new());
    loop {
        let decision =
            if model_is_local { model::decide(&history) } else { parse(post("model", &history).send()?)? };
        let Some(tool) = decision["tool"].as_str() else { return Ok(decision["answer"].to_string()) };
        let result = parse(call_tool(post(tool, &decision["args"]))?)?;
        history.as_array_mut().expect("built above").push(result);
    }
}
