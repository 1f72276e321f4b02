//! `init`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::limits::MAX_IMPORT_BYTES;
use bulwark_common::source::SourceFile;
use bulwark_common::{InputError, encoding};
use bulwark_report::terminal;
use serde_json::json;

use crate::{args, disk, drafting, scaffold, session};

const SAMPLE_COMMAND: [&str; 2] = ["python3", "agent.py"];
const SAMPLE_TASK: &str = "Write here what the agent is asked to do.";

fn read(path: &Path) -> Result<Arc<SourceFile>, InputError> {
    let (name, text) = (
        path.display().to_string(),
        encoding::decode_text_file(disk::read(path, MAX_IMPORT_BYTES)?, MAX_IMPORT_BYTES),
    );
    text.map_err(|flaw| InputError::new(format!("{name} is {flaw}"))).map(|text| SourceFile::new(name, text))
}

pub fn init(args: &args::Init) -> Result<bool> {
    let Some(file) = args.from_har.as_ref().or(args.from_openapi.as_ref()) else {
        return scaffold::scaffold(args);
    };
    let folder = file.parent().unwrap_or(file);
    let (file, beside) = (read(file)?, |path: &str| disk::read(&folder.join(path), MAX_IMPORT_BYTES));
    let (files, _lock) = drafting::open(&args.drafting)?;
    let (mut manifest, mut to_do) = (drafting::manifest(&args.drafting, &files)?, Vec::new());
    if manifest.get(&["agent"]).is_null() {
        manifest.set(&["agent", "command"], json!(SAMPLE_COMMAND));
        to_do.push("set `command` under [agent] to what runs your agent".to_owned());
    }
    manifest.extend(&["tasks"], args.tasks.iter().map(|task| json!(task)));
    if manifest.tasks().is_empty() && manifest.get(&["backend"]).is_null() {
        manifest.set(&["tasks"], json!([SAMPLE_TASK]));
        to_do.push("write the agent's `tasks`".into());
    }
    // The file was not recorded with these variables, and may still hold their secrets.
    drafting::variables(&args.drafting, &manifest)?;
    let setting = drafting::setting(&args.drafting, &files, manifest, BTreeMap::new());
    let mut draft = match args.from_har {
        Some(_) => bulwark_import::from_har(setting, &file, &beside, &args.only)?,
        None => bulwark_import::from_openapi(setting, &file, &beside, args.url.as_deref(), &args.only)?,
    };
    draft.notes.extend(to_do);
    let (_, drafted) = drafting::write(&args.drafting, &files, &draft)?;
    session::print(args.drafting.json, &drafted, terminal::imported).map(|()| true)
}
