//! A run as one document, which the dashboard fetches and `report.html` holds.

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_redact::hide_secrets;
use bulwark_store::run_files::{EXPLORATION, Files, GATE, HEADLINE, JOURNAL, RESULT, SCORECARD, json};
use bulwark_store::{Headline, RunRecord, RunStatus};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::journal::JournalFile;
use crate::web;

/// The possible names of a run's result file, which holds what its command prints with `--json`.
const RESULTS: [&str; 6] = [RESULT, SCORECARD, EXPLORATION, "audit.json", GATE, "check.json"];

fn is_document(path: &str) -> bool {
    path.ends_with(".md") || path.ends_with(".patch")
}

/// Whether [`run`] uses the file.
pub fn is_shown(path: &str) -> bool {
    is_document(path) || RESULTS.contains(&path) || [JOURNAL, HEADLINE].contains(&path)
}

fn parse<T: DeserializeOwned>(files: &Files, name: &str) -> Option<T> {
    serde_json::from_str(files.get(name)?).ok()
}

/// Builds the JSON document of a run from its record and its files.
pub fn run(record: &RunRecord, files: &Files) -> Value {
    let documents = files.iter().filter(|(path, _)| is_document(path));
    let journal = JournalFile::of(files);
    let mut view = json!({
        "schema": SCHEMA,
        "id": record.id,
        "command": record.command,
        "target": record.target,
        "started": record.started,
        "status": RunStatus::Finished,
        "seed": record.seed,
        "usage": record.usage,
        "headline": parse(files, HEADLINE).map(Headline::mark_old_claim),
        "result": RESULTS.iter().find_map(|name| parse::<Value>(files, name)),
        "live": record.live,
        "files": Value::from_iter(documents.clone().map(|(path, text)| (path, text.as_str()))),
        "file_commands": journal.file_commands,
        "next_steps": journal.next_steps,
    });
    hide_secrets(&mut view);
    // A patch in which a secret is hidden no longer applies, so the page must not offer it.
    let redacted =
        documents.filter(|(path, text)| view["files"][path] != **text).map(|(path, _)| path.as_str());
    view["redacted_files"] = Vec::from_iter(redacted).into();
    // The events and the trials were scrubbed as they were written.
    view["events"] = journal.events.into();
    view["trials"] = journal.trials.into();
    view
}

/// Adds the headline and the HTML report, which every run has.
pub fn add_report_files(record: &RunRecord, headline: &Headline, mut files: Files) -> Result<Files> {
    let headline = Headline { verdict: headline.verdict.to_lowercase(), ..headline.clone() };
    files.insert(HEADLINE.into(), json(&headline)?);
    files.insert("report.html".into(), web::report(&run(record, &files)));
    Ok(files)
}
