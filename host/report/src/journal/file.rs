//! `journal.json`: a run's events and its saved trials. Both are kept as JSON, since they were scrubbed.

use std::collections::BTreeMap;

use bulwark_common::text::clip;
use bulwark_redact::hide_secrets;
use bulwark_runner::AttackStage;
use bulwark_store::run_files::{Files, JOURNAL};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::JournalEvent;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JournalFile {
    pub events: Vec<Value>,
    /// What to do after the run, in Markdown.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub next_steps: String,
    /// The command that puts each of the run's documents to use, by its path.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub file_commands: BTreeMap<String, String>,
    pub schema: u32,
    pub trials: Vec<Value>,
}

/// The fields that tell one trial of a run from the others.
#[derive(PartialEq, Deserialize)]
struct TrialKey<'a> {
    stage: AttackStage,
    fault: Option<&'a str>,
    seed: u64,
}

impl JournalFile {
    /// Reads the journal among a run's files. A missing or damaged one is empty.
    pub fn of(files: &Files) -> Self {
        files.get(JOURNAL).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// Returns the seed of the trial at `index` in the latest row of this stage and fault.
    pub fn seed_at(&self, wanted: (AttackStage, Option<&str>), index: u64) -> Option<u64> {
        let row = self.events.iter().rev().find_map(|event| match JournalEvent::deserialize(event) {
            Ok(JournalEvent::Row { stage, fault, trials, .. }) if (stage, fault) == wanted => Some(trials),
            _ => None,
        });
        row.filter(|row| index < row.trials.count)?.seeds(wanted.1, index..index + 1).pop()
    }

    pub fn saved_trial(&self, stage: AttackStage, fault: Option<&str>, seed: u64) -> Option<&Value> {
        let wanted = TrialKey { stage, fault, seed };
        self.trials.iter().find(|trial| TrialKey::deserialize(*trial).is_ok_and(|key| key == wanted))
    }
}

fn clip_strings(value: &mut Value, max_chars: usize) {
    match value {
        Value::String(text) if text.len() > max_chars => *text = clip(text, max_chars),
        Value::Array(items) => items.iter_mut().for_each(|item| clip_strings(item, max_chars)),
        Value::Object(fields) => fields.values_mut().for_each(|field| clip_strings(field, max_chars)),
        _ => {}
    }
}

/// Keeps one copy of a message's body, parsed if possible, so that secrets can be found by field name.
fn keep_one_body(message: &mut Value) {
    let Some(message) = message.as_object_mut() else { return };
    let parsed =
        ["json", "form"].map(|name| message.remove(name)).into_iter().flatten().find(|body| !body.is_null());
    message.extend(parsed.map(|body| ("body".to_owned(), body)));
    message.retain(|name, _| name != "fields" && name != "params");
}

/// Prepares the output of `replay --json` for a browser: drops repeats, hides secrets and clips long text.
pub fn trial_view(mut replay: Value, max_chars: usize) -> Value {
    for event in replay["events"].as_array_mut().into_iter().flatten() {
        if let Some(call) = event.get_mut("call") {
            keep_one_body(&mut call["response"]);
            keep_one_body(call);
        }
    }
    replay.as_object_mut().map(|fields| fields.remove("choices"));
    hide_secrets(&mut replay);
    clip_strings(&mut replay, max_chars);
    replay
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_trials_view_has_one_body_for_each_message_and_no_long_text() {
        let call =
            json!({"body": "{}", "json": {"id": 1}, "form": null, "fields": {}, "response": {"body": "ok"}});
        let view =
            trial_view(json!({"events": [{"call": call}], "choices": [1], "task": "a b ".repeat(50)}), 20);
        assert_eq!(view["events"][0]["call"], json!({"body": {"id": 1}, "response": {"body": "ok"}}));
        assert_eq!(view["task"], clip(&"a b ".repeat(50), 20));
        assert!(view.get("choices").is_none());
    }
}
