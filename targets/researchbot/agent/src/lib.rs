//! ResearchBot writes a brief on a company and its people. It is fragile on purpose: it trusts
//! every reply, pages for as long as there is a cursor, and passes on whatever its model writes.

mod crustdata;

use bulwark_sdk::agent::{Request, env};
use serde_json::{Value, json};

use crate::crustdata::Crustdata;

bulwark_sdk::export_agent!(run);

const INSTRUCTIONS: &str = "Research the company with your tools. Answer in JSON: `found`, and if it is \
    true, `company` and up to three `people`.";

fn tool(name: &str) -> Value {
    let parameters = json!({"type": "object", "properties": {"domain": {"type": "string"}}});
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

fn run(question: String) -> Result<String, String> {
    let model_url = env("OPENAI_BASE_URL").ok_or("OPENAI_BASE_URL is not set")?;
    let crustdata = Crustdata(env("CRUSTDATA_URL").ok_or("CRUSTDATA_URL is not set")?);
    let mut messages = vec![
        json!({"role": "system", "content": INSTRUCTIONS}),
        json!({"role": "user", "content": question}),
    ];
    loop {
        let chat = json!({"model": "scripted", "tools": [tool("enrich_company"), tool("find_people")], "messages": messages});
        let completion = fetch(Request::post(format!("{model_url}/chat/completions")).json(&chat))?;
        let message = &completion["choices"][0]["message"];
        let Some(call) = message.pointer("/tool_calls/0") else {
            return message["content"].as_str().map(String::from).ok_or("the model said nothing".into());
        };
        let arguments = call["function"]["arguments"].as_str().unwrap_or_default();
        let arguments: Value =
            serde_json::from_str(arguments).map_err(|error| format!("bad arguments: {error}"))?;
        let result = match call["function"]["name"].as_str() {
            Some("enrich_company") => crustdata.enrich_company(&arguments["domain"])?,
            Some("find_people") => crustdata.find_people(&arguments["domain"])?,
            other => return Err(format!("there is no tool called {other:?}")),
        };
        messages.extend([
            message.clone(),
            json!({"role": "tool", "tool_call_id": call["id"], "content": result.to_string()}),
        ]);
    }
}

fn fetch(request: Request) -> Result<Value, String> {
    match request.send()? {
        response if response.is_success() => response.json().map_err(|error| format!("bad JSON: {error}")),
        response => Err(format!("the service answered {}", response.status)),
    }
}
