//! Writes a target from a HAR file or an OpenAPI document.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use bulwark_common::limits::MAX_IMPORT_BYTES;
use bulwark_common::source::SourceFile;
use bulwark_import::{from_har, from_openapi};
use bulwark_report::imported::ImportReport;
use serde_json::json;

use super::draft::{DraftOptions, lock_folder};
use crate::disk;

const SAMPLE_COMMAND: [&str; 2] = ["python3", "agent.py"];
const SAMPLE_TASK: &str = "Write here what the agent is asked to do.";

pub enum ImportSource<'a> {
    Har(&'a Path),
    /// A document, and a base URL to use in place of its own.
    OpenApi(&'a Path, Option<&'a str>),
}

/// Imports the calls whose method and URL hold a text of `only`, or all of them if it is empty.
pub fn import(
    options: &DraftOptions,
    source: ImportSource,
    only: &[String],
    tasks: &[String],
) -> Result<ImportReport> {
    let (ImportSource::Har(path) | ImportSource::OpenApi(path, _)) = source;
    let bytes = disk::read(path, MAX_IMPORT_BYTES)?;
    let file = SourceFile::decode(path.display().to_string(), bytes, MAX_IMPORT_BYTES)?;
    let read_beside = |name: &str| disk::read(&path.parent().unwrap_or(path).join(name), MAX_IMPORT_BYTES);
    let (files, _lock) = lock_folder(&options.folder)?;
    let (mut manifest, mut to_do) = (options.manifest(&files)?, Vec::new());
    if manifest.get(&["agent"]).is_null() {
        manifest.set(&["agent", "command"], json!(SAMPLE_COMMAND));
        to_do.push("set `command` under [agent] to what runs your agent".to_owned());
    }
    manifest.extend(&["tasks"], tasks.iter().map(|task| json!(task)));
    if manifest.tasks().is_empty() && manifest.get(&["backend"]).is_null() {
        manifest.set(&["tasks"], json!([SAMPLE_TASK]));
        to_do.push("write the agent's `tasks`".into());
    }
    // The file was not recorded with these variables, and may still hold their secrets.
    options.variables(&manifest)?;
    let context = options.context(&files, manifest, BTreeMap::new());
    let mut draft = match source {
        ImportSource::Har(_) => from_har(context, &file, &read_beside, only)?,
        ImportSource::OpenApi(_, url) => from_openapi(context, &file, &read_beside, url, only)?,
    };
    draft.notes.extend(to_do);
    Ok(options.write(&files, &draft)?.1)
}
