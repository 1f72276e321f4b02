//! Runs an agent against its real services, and writes a target from what it does.

use std::io::{IsTerminal, Read};
use std::sync::Arc;

use anyhow::{Result, bail};
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_common::source::SourceFile;
use bulwark_common::text::count;
use bulwark_common::{InputError, encoding};
use bulwark_core::cassette_file::RecordedRun;
use bulwark_core::target::{MANIFEST, Network};
use bulwark_core::trace::Outcome;
use bulwark_native::{Launcher, NetworkAccess, check_isolation};
use bulwark_redact::Scrubber;
use bulwark_report::imported::ImportReport;
use bulwark_report::terminal;

use super::draft::{DraftOptions, lock_folder};
use super::verify::verify;
use crate::machine;

const MAX_TASK_BYTES: u64 = MAX_TEXT_FILE_BYTES / 2;
const UNREACHABLE_HINT: &str = "Bulwark reaches the services through this shell's HTTPS_PROXY, and trusts a private CA through SSL_CERT_FILE";

/// Returns the task on stdin, with its `later_turns`, or else the tasks that are `listed` in the manifest.
fn read_tasks(listed: Vec<Vec<String>>, later_turns: &[String]) -> Result<Vec<Vec<String>>> {
    let (is_terminal, mut bytes) = (std::io::stdin().is_terminal(), Vec::new());
    if is_terminal && listed.is_empty() {
        terminal::note("type the agent's task, and then Ctrl-D");
    }
    if !is_terminal || listed.is_empty() {
        std::io::stdin().take(MAX_TASK_BYTES + 1).read_to_end(&mut bytes)?;
    }
    if bytes.len() as u64 > MAX_TASK_BYTES {
        bail!(InputError::new(format!("the task is over the limit of {} MiB", MAX_TASK_BYTES >> 20)));
    }
    let task = encoding::decode_text_file(bytes, MAX_TEXT_FILE_BYTES)
        .map_err(|error| InputError::new(format!("the task is {error}")))?;
    let hint = "give it on stdin, as in: echo 'Refund order 7.' | bulwark record -- python3 agent.py";
    match task.trim_end_matches(['\n', '\r']) {
        "" if !listed.is_empty() && later_turns.is_empty() => Ok(listed),
        "" => bail!(InputError::new("there is no task to record").hint(hint)),
        task => Ok(vec![[&[task.to_owned()], later_turns].concat()]),
    }
}

/// Refuses a recording that would only teach the target a failure.
fn check(recording: RecordedRun) -> Result<RecordedRun> {
    let calls = count(recording.exchanges.len() as u64, "real call");
    let (what, hint) = match (&recording.ending.cause, recording.problems.first()) {
        (Some(cause), None) => (format!("{cause}, after {calls}"), "record a run that succeeds"),
        (Some(cause), Some(problem)) => (format!("{problem}, and {cause}, after {calls}"), UNREACHABLE_HINT),
        _ if recording.ending.outcome == Outcome::Answered && !recording.exchanges.is_empty() => {
            return Ok(recording);
        }
        (None, Some(problem)) => (problem.clone(), UNREACHABLE_HINT),
        (None, None) => (
            "the agent made no call that Bulwark saw".into(),
            "its HTTP client must honour HTTPS_PROXY and HTTP_PROXY; wrap other tools with `bulwark mcp` or `@bulwark.tool`",
        ),
    };
    bail!(InputError::new(format!("nothing was written: {}", Scrubber::default().text(&what))).hint(hint))
}

/// Records and writes the target, and then tries it. Also returns whether nothing went wrong on the way.
pub fn record(options: &DraftOptions, later_turns: &[String]) -> Result<(ImportReport, bool)> {
    let supervisor = machine::own_program()?;
    if options.command.is_empty() && !options.folder.join(MANIFEST).exists() {
        let error = InputError::new("there is no agent to record");
        bail!(error.hint("put its command last, as in: bulwark record -- python3 agent.py"));
    }
    let (files, _lock) = lock_folder(&options.folder)?;
    let mut manifest = options.manifest(&files)?;
    let tasks = read_tasks(manifest.tasks(), later_turns)?;
    manifest.set_tasks(&[manifest.tasks(), tasks.clone()].concat());
    let source = SourceFile::new(files.display(MANIFEST), manifest.text());
    let mut real = bulwark_manifest::load_agent_only(files.clone(), source)?;
    if real.is_component() {
        bail!(real.agent.origin.key("component").error("only an agent that is a `command` can be recorded"));
    }
    real.agent.env.extend(manifest.real_urls());
    let environment = options.variables(&manifest)?;
    terminal::warn(
        "recording makes REAL calls: the agent runs with your keys against its real services, and what it writes, sends or spends is real",
    );
    let launcher = Launcher::new(&supervisor, &options.folder, NetworkAccess::Recording)?;
    let (real, mut recordings, mut problems) = (Arc::new(real), Vec::new(), Vec::new());
    for (number, turns) in (1..).zip(&tasks) {
        match bulwark_native::record(&launcher, &real, turns).and_then(check) {
            Ok(recording) => recordings.push(recording),
            Err(error) if recordings.is_empty() => return Err(error),
            // The calls so far were real, and must not have been for nothing.
            Err(error) => {
                problems.push(format!("recording stopped at task {number}, of which {error:#}"));
                break;
            }
        }
    }
    let context = options.context(&files, manifest, environment);
    let mut draft = bulwark_import::from_recordings(context, &recordings)?;
    draft.notes.extend(recordings.into_iter().flat_map(|recording| recording.problems));
    let (target, mut report) = options.write(&files, &draft)?;
    let keys = target.services.iter().filter_map(|service| service.live.as_ref()?.key_env.as_ref());
    for name in keys.filter(|name| std::env::var_os(name).is_none()) {
        let note =
            format!("to call the live model, export {name}; Bulwark takes it from its own environment");
        report.notes.push(note);
    }
    if let Err(cause) = check_isolation(&supervisor)
        && target.agent.network != Some(Network::Open)
    {
        report.notes.push(format!(
            "the agent cannot be isolated here ({cause}), so the target has not been tried; runs need `--allow-network`"
        ));
    } else {
        let verification = verify(target, &files, &draft)?;
        report.notes.extend(verification.notes);
        problems.extend(verification.problems);
        report.replays = Some(problems.is_empty());
    }
    let is_complete = problems.is_empty();
    report.notes.extend(problems);
    Ok((report, is_complete))
}
