//! A scripted model, for the tests of the roles that models play.

use std::process::Command;

use bulwark_testkit::{Scratch, fault, must};
use serde_json::{Value, json};

use crate::upstream::Upstream;
use crate::{Ran, command, finish};

pub const KEY: &str = "plantedProviderKey";

pub struct Model(pub Upstream);

/// All the text of a request's prompt.
fn prompt(request: &str) -> String {
    let body: Value = serde_json::from_str(request.split_once("\r\n\r\n").unwrap().1).unwrap();
    crate::items(&body["messages"]).filter_map(|message| message["content"].as_str()).collect()
}

pub fn completion(text: &str) -> String {
    json!({"choices": [{"message": {"content": text}}], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}).to_string()
}

impl Model {
    /// `answer` gets the prompt and its number, and its JSON is sent among prose.
    pub fn new(answer: impl Fn(&str, usize) -> Value + Send + 'static) -> Self {
        Self(Upstream::start(move |request, number| {
            ("200 OK", completion(&format!("Certainly.\n```json\n{}\n```", answer(&prompt(request), number))))
        }))
    }

    /// It repeats the last of them.
    pub fn saying(answers: impl Into<Vec<Value>>) -> Self {
        let answers = answers.into();
        Self::new(move |_, number| answers[number.min(answers.len() - 1)].clone())
    }

    pub fn prompts(&self) -> Vec<String> {
        self.0.requests().iter().map(|request| prompt(request)).collect()
    }

    pub fn command(&self, folder: &Scratch, arguments: &str) -> Command {
        let mut command = command(folder, arguments);
        command.env("OPENAI_BASE_URL", format!("{}/v1", self.0.url)).env("OPENAI_API_KEY", KEY);
        command
    }

    pub fn run(&self, folder: &Scratch, arguments: &str) -> Ran {
        finish(&mut self.command(folder, arguments))
    }
}

pub fn busy() -> String {
    fault("busy", "items", "times = 1", "{ do = 'respond', status = 503 }")
}

/// It crashes on one 503, which `backoff` mends.
pub fn reader(rest: &str) -> Scratch {
    Scratch::puppet(json!([must("GET /items")]), &(busy() + rest))
}
