//! A run as one document, which the dashboard fetches and `report.html` holds.

use std::io;

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_common::limits::MAX_SHARD_BYTES;
use bulwark_common::text::clip;
use bulwark_redact::hide_secrets;
use bulwark_store::headline::{HEADLINE, Headline};
use bulwark_store::run_files::{Files, JOURNAL};
use bulwark_store::{RunRecord, Store, run_files};
use serde_json::{Value, json};

use crate::web;

pub const REPORT: &str = "report.html";
/// The possible names of a run's result file, which holds what its command prints with `--json`.
const RESULTS: [&str; 6] = [
    run_files::RESULT,
    run_files::SCORECARD,
    run_files::EXPLORATION,
    "audit.json",
    run_files::GATE,
    "check.json",
];

fn is_document(path: &str) -> bool {
    path.ends_with(".md") || path.ends_with(".patch")
}

/// Whether [`run`] uses the file.
pub fn is_shown(path: &str) -> bool {
    is_document(path) || RESULTS.contains(&path) || [JOURNAL, HEADLINE].contains(&path)
}

fn parse(files: &Files, name: &str) -> Option<Value> {
    serde_json::from_str(files.get(name)?).ok()
}

/// Builds the JSON document of a run from its record and its files.
pub fn run(record: &RunRecord, files: &Files) -> Value {
    let texts: Value = files
        .iter()
        .filter(|(path, _)| is_document(path))
        .map(|(path, text)| (path, text.as_str()))
        .collect();
    let mut view = json!({
        "schema": SCHEMA,
        "id": record.id,
        "command": record.command,
        "target": record.target,
        "started": record.started,
        "status": "finished",
        "seed": record.seed,
        "usage": record.usage,
        "headline": parse(files, HEADLINE).and_then(|kept| serde_json::from_value(kept).ok()).map(Headline::mark_old_claim),
        "result": RESULTS.iter().find_map(|name| parse(files, name)),
        "files": texts,
    });
    hide_secrets(&mut view);
    // The journal was scrubbed as it was written.
    let mut journal = parse(files, JOURNAL).unwrap_or_default();
    for list in ["events", "trials"] {
        view[list] = journal.get_mut(list).map_or(json!([]), Value::take);
    }
    view
}

/// Adds the headline and the HTML report, which every run has. `verdict` is a word or two.
pub fn add_report_files(record: &RunRecord, verdict: &str, mut files: Files) -> Result<Files> {
    let headline =
        Headline::of(verdict, &RESULTS.iter().find_map(|name| parse(&files, name)).unwrap_or_default());
    files.insert(HEADLINE.into(), run_files::json(&headline)?);
    files.insert(REPORT.into(), web::page(Some(&run(record, &files))));
    Ok(files)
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
pub fn trial(mut replay: Value, max_chars: usize) -> Value {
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

pub fn stored(store: &Store, record: &RunRecord) -> io::Result<Value> {
    let folder = store.open_run(&record.id)?;
    let read = |path: String| {
        let text = String::from_utf8_lossy(&folder.read(&path, MAX_SHARD_BYTES)?).into_owned();
        Ok((path, text))
    };
    let files =
        folder.list("").into_iter().filter(|path| is_shown(path)).map(read).collect::<io::Result<_>>()?;
    Ok(run(record, &files))
}
