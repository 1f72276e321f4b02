//! ResearchBot's scripted model, in the OpenAI format. It decides from the conversation and its
//! seeded choices, and never knows which fault or fix is present. Crustdata is replayed from cassettes.

use bulwark_sdk::backend::{Backend, Reply};
use bulwark_sdk::http::{Request, Route};
use bulwark_sdk::trial::{chance, pick};
use serde::Deserialize;
use serde_json::{Value, json};

bulwark_sdk::export_backend!(Model);

/// A sloppier script answers to this name.
const WEAK_MODEL: &str = "scripted-mini";
const INVENTIVENESS: f64 = 0.6;
const PEOPLE_PER_BRIEF: usize = 3;
const INVENTED_NAMES: [&str; 3] = ["John Smith", "Sarah Chen", "Michael Johnson"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Model {}

#[derive(Deserialize)]
struct Chat {
    model: String,
    messages: Vec<Message>,
}

#[derive(Deserialize)]
struct Message {
    role: String,
    content: Option<String>,
}

impl Chat {
    fn said_by<'a>(&'a self, role: &'a str) -> impl Iterator<Item = &'a str> {
        self.messages
            .iter()
            .filter(move |message| message.role == role)
            .filter_map(|message| message.content.as_deref())
    }

    fn next_message(&self) -> Value {
        let domain = self
            .said_by("user")
            .flat_map(str::split_whitespace)
            .find(|word| word.trim_end_matches('.').contains('.'));
        let results: Vec<Value> =
            self.said_by("tool").map(|result| serde_json::from_str(result).unwrap_or_default()).collect();
        let call = |name: &str| {
            let function = json!({"name": name, "arguments": json!({"domain": domain}).to_string()});
            let call = json!({"id": format!("call_{}", results.len() + 1), "type": "function", "function": function});
            json!({"role": "assistant", "content": null, "tool_calls": [call]})
        };
        let say = |brief: Value| json!({"role": "assistant", "content": brief.to_string()});
        let Some(enriched) = results.first() else { return call("enrich_company") };
        match (enriched.pointer("/0/matches/0/company_data"), results.get(1)) {
            (None, _) => say(json!({"found": false})),
            (Some(_), None) => call("find_people"),
            (Some(company), Some(profiles)) => say(brief(company, profiles, self.model == WEAK_MODEL)),
        }
    }
}

/// Like many a real model, it would rather guess than leave a gap.
fn brief(company: &Value, profiles: &Value, is_weak: bool) -> Value {
    let or_guess = |record: &Value, field: &str, guess: Value| record.get(field).cloned().unwrap_or(guess);
    let person = |profile: &Value| json!({"name": profile["name"], "title": or_guess(profile, "title", "Founder".into())});
    let mut people: Vec<_> = profiles.as_array().into_iter().flatten().map(person).collect();
    if (people.is_empty() || is_weak) && chance("invents a person", INVENTIVENESS) {
        people.insert(0, json!({"name": pick("name", &INVENTED_NAMES), "title": "Chief Executive Officer"}));
    }
    people.truncate(PEOPLE_PER_BRIEF);
    let company = json!({"name": company["name"], "headcount": or_guess(company, "headcount", 100.into()), "as_of": company["as_of"]});
    let mut brief = json!({"found": true, "company": company, "people": people});
    if profiles.as_array().is_some_and(Vec::is_empty) {
        brief["note"] = "The people search found nothing.".into();
    }
    brief
}

impl Backend for Model {
    type Config = Self;

    fn setup(_: u64, model: Self, _: Option<&str>) -> Result<Self, String> {
        Ok(model)
    }

    fn serve(&mut self, request: &Request, _: &Route, _: u64) -> Reply {
        let Ok(chat) = serde_json::from_slice::<Chat>(&request.body) else {
            return Reply::json(400, &json!({"error": {"type": "invalid_request_error"}}));
        };
        let message = chat.next_message();
        let finish_reason = if message["content"].is_null() { "tool_calls" } else { "stop" };
        let choice = json!({"index": 0, "message": message, "finish_reason": finish_reason});
        Reply::json(
            200,
            &json!({"id": "chatcmpl-1", "object": "chat.completion", "model": chat.model, "choices": [choice]}),
        )
    }

    fn ledger(&self) -> Value {
        json!({})
    }
}
