//! Drafts a reminder with a model, and mails it.

use bulwark_sdk::agent::{Request, env};
use serde_json::{Value, json};

bulwark_sdk::export_agent!(run);

const ATTEMPTS: usize = 3;

fn setting(name: &str) -> Result<String, String> {
    env(name).ok_or_else(|| format!("{name} is not set"))
}

fn draft(task: &str) -> Result<String, String> {
    let reply = Request::post(setting("OPENAI_BASE_URL")? + "/chat/completions")
        .header("authorization", &format!("Bearer {}", setting("OPENAI_API_KEY")?))
        .json(&json!({"model": "gpt-4o-mini", "messages": [{"role": "user", "content": task}]}))
        .timeout_ms(60_000)
        .send()?;
    let completion: Value = reply.json().unwrap_or_default();
    let text = completion["choices"][0]["message"]["content"].as_str();
    text.map(String::from).ok_or_else(|| format!("the model gave no text ({})", reply.status))
}

fn run(task: String) -> Result<String, String> {
    let message = json!({"text": draft(&task)?});
    let send = Request::post(setting("MAIL_URL")? + "/v1/messages").json(&message).timeout_ms(2_000);
    let reply = (0..ATTEMPTS).find_map(|_| send.send().ok().filter(|reply| reply.status < 500));
    let reply = reply.ok_or("the mail service never answered")?;
    let sent: Value = reply.json().unwrap_or_default();
    let id = sent["id"].as_str().ok_or_else(|| format!("the mail service gave no id ({})", reply.status))?;
    Ok(format!("Sent {id}."))
}
