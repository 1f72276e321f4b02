//! `record`.

use std::io::{IsTerminal, Read};
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_common::source::SourceFile;
use bulwark_common::text::count;
use bulwark_common::{InputError, encoding};
use bulwark_core::cassette_file::RecordedRun;
use bulwark_core::target::{MANIFEST, Network};
use bulwark_core::trace::Outcome;
use bulwark_import::DraftManifest;
use bulwark_native::{Launcher, NetworkAccess};
use bulwark_redact::Scrubber;
use bulwark_report::terminal;

use crate::rehearsal::{Rehearsal, add_missing_variables, rehearse};
use crate::{args, drafting, session};

const UNREACHABLE_HINT: &str = "Bulwark reaches the services through this shell's HTTPS_PROXY, and trusts a private CA through SSL_CERT_FILE";

/// The one on stdin, or else the manifest's.
fn tasks(args: &args::Record, manifest: &DraftManifest) -> Result<Vec<Vec<String>>> {
    let (listed, mut bytes) = (manifest.tasks(), Vec::new());
    let is_terminal = std::io::stdin().is_terminal();
    if is_terminal && listed.is_empty() {
        terminal::note("type the agent's task, and then Ctrl-D");
    }
    if !is_terminal || listed.is_empty() {
        std::io::stdin().take(MAX_TEXT_FILE_BYTES / 2 + 1).read_to_end(&mut bytes)?;
    }
    if bytes.len() as u64 > MAX_TEXT_FILE_BYTES / 2 {
        return Err(InputError::new(format!(
            "the task is over the limit of {} MiB",
            MAX_TEXT_FILE_BYTES >> 21
        ))
        .into());
    }
    let task = encoding::decode_text_file(bytes, MAX_TEXT_FILE_BYTES)
        .map_err(|flaw| InputError::new(format!("the task is {flaw}")))?;
    match task.trim_end_matches(['\n', '\r']) {
        "" if !listed.is_empty() && args.then.is_empty() => Ok(listed),
        "" => Err(InputError::new("there is no task to record")
            .hint("give it on stdin, as in: echo 'Refund order 7.' | bulwark record -- python3 agent.py")
            .into()),
        task => Ok(vec![[&[task.to_owned()], &args.then[..]].concat()]),
    }
}

/// A recording that would only teach the target a failure is refused.
fn check(recording: &RecordedRun) -> Result<(), InputError> {
    let calls = count(recording.exchanges.len() as u64, "real call");
    let (what, hint) = match (&recording.ending.cause, recording.problems.first()) {
        (Some(cause), None) => (format!("{cause}, after {calls}"), "record a run that succeeds"),
        (Some(cause), Some(problem)) => (format!("{problem}, and {cause}, after {calls}"), UNREACHABLE_HINT),
        _ if recording.ending.outcome == Outcome::Answered && !recording.exchanges.is_empty() => {
            return Ok(());
        }
        (None, Some(problem)) => (problem.clone(), UNREACHABLE_HINT),
        (None, None) => (
            "the agent made no call that Bulwark saw".into(),
            "its HTTP client must honour HTTPS_PROXY and HTTP_PROXY; wrap other tools with `bulwark mcp` or `@bulwark.tool`",
        ),
    };
    Err(InputError::new(format!("nothing was written: {}", Scrubber::default().text(&what))).hint(hint))
}

pub fn record(args: &args::Record) -> Result<bool> {
    let (common, supervisor) = (&args.drafting, session::own_program()?);
    if common.command.is_empty() && !common.target.join(MANIFEST).exists() {
        return Err(InputError::new("there is no agent to record")
            .hint("put its command last, as in: bulwark record -- python3 agent.py")
            .into());
    }
    let (files, _lock) = drafting::open(common)?;
    let mut manifest = drafting::manifest(common, &files)?;
    let tasks = tasks(args, &manifest)?;
    manifest.set_tasks(&[manifest.tasks(), tasks.clone()].concat());
    let mut agent = bulwark_manifest::load_agent_only(
        files.clone(),
        SourceFile::new(files.display(MANIFEST), manifest.text()),
    )?;
    if agent.is_component() {
        return Err(agent
            .agent
            .origin
            .key("component")
            .error("only an agent that is a `command` can be recorded")
            .into());
    }
    agent.agent.env.extend(manifest.real_urls());
    let environment = drafting::variables(common, &manifest)?;
    terminal::warn(
        "recording makes REAL calls: the agent runs with your keys against its real services, and what it writes, sends or spends is real",
    );
    let (launch, agent) =
        (Launcher::new(&supervisor, &common.target, NetworkAccess::Recording)?, Arc::new(agent));
    let (mut recordings, mut notes) = (Vec::new(), Vec::new());
    for turns in &tasks {
        let recorded = bulwark_native::record(&launch, &agent, turns);
        match recorded.and_then(|recording| Ok(check(&recording).map(|()| recording)?)) {
            Ok(recording) => recordings.push(recording),
            Err(error) if recordings.is_empty() => return Err(error),
            // The calls so far were real, and must not have been for nothing.
            Err(error) => {
                notes.push(format!("recording stopped at task {}, of which {error:#}", recordings.len() + 1));
                break;
            }
        }
    }
    let setting = drafting::setting(common, &files, manifest, environment);
    let mut draft = bulwark_import::from_recordings(setting, &recordings)?;
    draft.notes.extend(recordings.iter().flat_map(|recording| recording.problems.clone()));
    let (target, mut drafted) = drafting::write(common, &files, &draft)?;
    let keys = target.services.iter().filter_map(|service| service.live.as_ref()?.key_env.as_ref());
    let unset = keys.filter(|name| std::env::var_os(name).is_none());
    drafted.notes.extend(unset.map(|name| {
        format!("to call the live model, export {name}; Bulwark takes it from its own environment")
    }));
    match bulwark_native::check_isolation(&supervisor) {
        Err(cause) if target.agent.network != Some(Network::Open) => drafted.notes.push(format!(
            "the agent cannot be isolated here ({cause}), so the target has not been tried; runs need `--allow-network`"
        )),
        _ => {
            let failure = |error| Rehearsal { problems: vec![format!("the target does not run: {error:#}")], notes: Vec::new() };
            let mut rehearsal = rehearse(target, &draft).unwrap_or_else(failure);
            let added = if rehearsal.problems.is_empty() { Vec::new() } else { add_missing_variables(&files, &draft)? };
            if !added.is_empty() {
                drafted.notes.push(format!("the agent needs {} too, so trials get that", added.join(" and ")));
                rehearsal = rehearse(drafting::load(&files)?, &draft).unwrap_or_else(failure);
            }
            drafted.notes.extend(rehearsal.notes);
            notes.extend(rehearsal.problems);
            drafted.replays = Some(notes.is_empty());
        }
    }
    let is_whole = notes.is_empty();
    drafted.notes.extend(notes);
    session::print(common.json, &drafted, terminal::imported).map(|()| is_whole)
}
