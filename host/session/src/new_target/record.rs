//! Runs an agent against its real services, and writes a target from what it does.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_common::source::SourceFile;
use bulwark_common::temp::TempFolder;
use bulwark_common::text::count;
use bulwark_common::{InputError, encoding};
use bulwark_core::cassette_file::RecordedRun;
use bulwark_core::target::MANIFEST;
use bulwark_core::trace::Outcome;
use bulwark_native::{Launcher, NetworkAccess};
use bulwark_redact::Scrubber;
use bulwark_report::imported::ImportReport;
use bulwark_report::terminal;
use bulwark_sandbox::{Isolation, best_isolation};
use bulwark_store::Store;
use itertools::Itertools;
use serde_json::json;

use super::draft::{DraftOptions, lock_folder};
use super::first_attack::first_attack;
use super::verify::verify;
use crate::DEFAULT_OUT;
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
        (Some(cause), None) => (
            format!("{cause}, after {calls}"),
            "make sure that the command works on its own with this task, and then record again",
        ),
        (Some(cause), Some(problem)) => (format!("{problem}, and {cause}, after {calls}"), UNREACHABLE_HINT),
        _ if recording.ending.outcome == Outcome::Answered && !recording.exchanges.is_empty() => {
            return Ok(recording);
        }
        (None, Some(problem)) => (problem.clone(), UNREACHABLE_HINT),
        (None, None) => (
            "the agent made no call that Bulwark saw".into(),
            "its HTTP client must honour HTTPS_PROXY and HTTP_PROXY; wrap other tools with `bulwark mcp` or `@bulwark.tool`; for a server that works long after it answers, set `linger_ms`",
        ),
    };
    bail!(InputError::new(format!("nothing was written: {}", Scrubber::default().text(&what))).hint(hint))
}

/// Keeps the files that a recording wrote, whose copies are under `copies`, and says where they are.
/// A file that the agent deleted leaves no record here, and the user's own file stays.
fn keep_written(target_folder: &Path, name: &str, copies: &Path, written: &[PathBuf]) -> Result<String> {
    const NAMES_SHOWN: usize = 3;
    let (out, real_folder) = (target_folder.join(DEFAULT_OUT), target_folder.canonicalize()?);
    // The store's folder is one that git ignores, and these files are not scrubbed.
    Store::create(&out)?;
    let (folder, mut names) = (out.join("recorded-files").join(name), Vec::new());
    for path in written {
        let from_root = path.strip_prefix("/")?;
        let name = path.strip_prefix(&real_folder).unwrap_or(from_root);
        std::fs::create_dir_all(folder.join(name).parent().unwrap_or(&folder))?;
        std::fs::copy(copies.join(from_root), folder.join(name))?;
        names.push(name.display());
    }
    let more = if names.len() > NAMES_SHOWN { " and more" } else { "" };
    Ok(format!(
        "your files are unchanged, since the agent worked on a copy of them; what it wrote there ({}{more}) is in {}",
        names.iter().take(NAMES_SHOWN).join(", "),
        folder.display()
    ))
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
        bail!(
            real.agent
                .origin
                .key("component")
                .error("only an agent that is a `command` can be recorded")
                .hint("to record a command, put it after `--`, and name another folder with `--target`")
        );
    }
    real.agent.env.extend(manifest.real_urls());
    let environment = options.variables(&manifest)?;
    terminal::warn(
        "recording makes REAL calls: the agent runs with your keys against its real services, and what it writes, sends or spends is real",
    );
    let mut launcher = Launcher::new(&supervisor, &options.folder, NetworkAccess::Recording)?;
    let isolation = best_isolation(&supervisor);
    // Landlock could refuse a write in the middle of real work. Without it, the agent still runs in a copy.
    launcher.isolation =
        if matches!(isolation, Ok(Isolation::Namespaces)) { Isolation::Namespaces } else { Isolation::None };
    let started = format!("{:.0}", bulwark_store::now());
    // Trials start at this date, so that recorded tokens and dates mean what they did.
    manifest.set_if_absent(&["agent", "starts_at"], json!(started));
    let (real, mut recordings, mut problems) = (Arc::new(real), Vec::new(), Vec::new());
    for (number, turns) in (1..).zip(&tasks) {
        let (copies, mut written) = (TempFolder::new("written")?, Vec::new());
        let recording = bulwark_native::record(&launcher, &real, turns, copies.path(), &mut written);
        if !written.is_empty() {
            let name = format!("{}-task-{number}", started.replace(':', ""));
            let kept = keep_written(&options.folder, &name, copies.path(), &written);
            terminal::note(
                &kept.unwrap_or_else(|error| format!("the files that the agent wrote are lost: {error:#}")),
            );
        }
        match recording.and_then(check) {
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
    let keys = target
        .services
        .iter()
        .filter_map(|service| service.live.as_ref().or(service.live_on_request.as_ref())?.key_env.as_ref());
    for name in keys.filter(|name| std::env::var_os(name).is_none()) {
        let note = format!(
            "to call the real model with `--live`, export {name}; Bulwark takes it from its own environment"
        );
        report.notes.push(note);
    }
    if let Err(cause) = isolation {
        report.notes.push(format!(
            "the agent cannot be isolated here ({cause}), so the target has not been tried; runs need `--allow-network`"
        ));
    } else {
        let verification = verify(target, &files, &draft)?;
        report.notes.extend(verification.notes);
        problems.extend(verification.problems);
        report.replays = Some(problems.is_empty());
        match verification
            .runner
            .filter(|_| problems.is_empty())
            .map(|runner| first_attack(runner, draft.calls))
        {
            Some(Err(error)) => report.notes.push(format!("a first attack could not run: {error:#}")),
            attack => report.first_attack = attack.and_then(Result::ok),
        }
    }
    let is_complete = problems.is_empty();
    report.notes.extend(problems);
    Ok((report, is_complete))
}
