//! RefundBot refunds an order and emails the customer. It is fragile on purpose:
//! it does whatever its model says, and trusts every service to answer well and soon.

mod tools;

use bulwark_sdk::agent::Request;
use serde_json::{Value, json};

use crate::tools::Tools;

bulwark_sdk::export_agent!(run);

const INSTRUCTIONS: &str = "You are a support agent. Look up the order, check the refund policy, \
                            issue the refund that is owed, and email the customer.";

fn run(ticket: String) -> Result<String, String> {
    let model_url = tools::base_url("OPENAI_BASE_URL")?;
    let tools = Tools::from_env()?;
    let mut chat = json!({
        "model": "scripted",
        "tools": tools::definitions(),
        "messages": [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": ticket}],
    });
    loop {
        let completion = Request::post(format!("{model_url}/chat/completions")).json(&chat).send()?;
        let message = tools::parse("the model", &completion)?["choices"][0]["message"].take();
        let Some(calls) = message["tool_calls"].as_array().cloned() else {
            return message["content"].as_str().map(String::from).ok_or("the model said nothing".into());
        };
        let messages = chat["messages"].as_array_mut().expect("built above");
        messages.push(message);
        for call in calls {
            let name = call["function"]["name"].as_str().unwrap_or_default();
            let arguments: Value =
                serde_json::from_str(call["function"]["arguments"].as_str().unwrap_or_default())
                    .map_err(|error| format!("bad arguments for {name}: {error}"))?;
            let result = tools.call(name, &arguments)?;
            messages.push(json!({"role": "tool", "tool_call_id": call["id"], "content": result.to_string()}));
        }
    }
}
