//! `record`.

use std::io::{IsTerminal, Read};
use std::sync::Arc;

use anyhow::Result;
use bulwark_campaign::arena::Bout;
use bulwark_campaign::{Arena, Reach, Settings};
use bulwark_core::choice::Choices;
use bulwark_core::limits::MAX_TEXT_FILE_BYTES;
use bulwark_core::scrub::Scrubber;
use bulwark_core::source::Source;
use bulwark_core::tape::Recording;
use bulwark_core::target::{MANIFEST, Network};
use bulwark_core::text::{clip, count};
use bulwark_core::trace::Outcome;
use bulwark_core::verdict::MEETS_GOAL_UNPROVOKED;
use bulwark_core::{InputError, Target, coding};
use bulwark_draft::Manifest;
use bulwark_report::terminal;
use bulwark_wire::Launch;

use crate::{args, drafting, session};

const TASK_CHARS: usize = 40;
const UNREACHABLE_HINT: &str = "Bulwark reaches the services through this shell's HTTPS_PROXY, and trusts a private CA through SSL_CERT_FILE";

/// The one on stdin, or else the manifest's.
fn tasks(args: &args::Record, manifest: &Manifest) -> Result<Vec<Vec<String>>> {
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
    let task = coding::file_text(bytes, MAX_TEXT_FILE_BYTES)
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
fn check(recording: &Recording, environment: &[(String, String)]) -> Result<(), InputError> {
    let mut scrubber = Scrubber::default();
    environment.iter().for_each(|(name, value)| scrubber.learn_named(name, value));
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
    Err(InputError::new(format!("nothing was written: {}", scrubber.text(&what))).hint(hint))
}

/// Runs each recorded task once more, against the target alone. Returns what went wrong.
fn rehearse(target: Target, tasks: &[Vec<String>]) -> Result<Vec<String>> {
    let settings = Settings {
        jobs: 1,
        faults: Vec::new(),
        groups: Vec::new(),
        supervisor: session::own_program()?,
        reach: if target.agent.network == Some(Network::Open) { Reach::Open } else { Reach::Isolated },
        mounts: None,
        models: Some(Arc::new(crate::outside::offline_models("this check calls no live model"))),
        rebuild: Box::new(|_, _| Ok(())),
        model_code: Default::default(),
        trials_run: Arc::default(),
        observer: Box::new(|_| {}),
    };
    let (arena, mut problems) = (Arena::new(session::simulator()?, target, settings)?, Vec::new());
    let target = &arena.target;
    for task in tasks {
        let has_recorded_model = |seed: &u64| {
            target.services.iter().flat_map(|service| &service.live).all(|live| live.sample(*seed) == 0)
        };
        let has_task = |seed: &u64| {
            Choices::new(*seed).task(target.tasks.len()).is_some_and(|index| target.tasks[index] == *task)
        };
        let Some(seed) = (0..1 << 24).filter(has_recorded_model).find(has_task) else { continue };
        let (trace, verdict) = arena.trial(Bout { build: &arena.original, attack: None }, seed)?;
        let says = |rule: String| match rule.as_str() {
            MEETS_GOAL_UNPROVOKED => "it misses the goal".into(),
            _ => format!("it breaks \"{rule}\""),
        };
        let broken = verdict.broken_rules(target).into_iter().map(says);
        let remedy = match verdict.gap {
            Some(_) => {
                "if that varies from run to run, add it to the service's `mask.fields` or `mask.patterns`, and if it was scrubbed, use `--keep`"
            }
            None => "loosen the rule or the `goal` if this task is meant to differ",
        };
        let all: Vec<_> = verdict.gap.iter().cloned().chain(broken).chain(trace.ending.cause).collect();
        problems.extend((!all.is_empty()).then(|| {
            format!(
                "\"{}\" does not replay (--seed {seed}): {}; {remedy}",
                clip(&task[0], TASK_CHARS),
                all.join("; ")
            )
        }));
    }
    Ok(problems)
}

pub fn record(args: &args::Record) -> Result<bool> {
    let (common, supervisor) = (&args.drafting, session::own_program()?);
    if common.command.is_empty() && !common.target.join(MANIFEST).exists() {
        return Err(InputError::new("there is no agent to record")
            .hint("put its command last, as in: bulwark record -- python3 agent.py")
            .into());
    }
    let files = drafting::open(common)?;
    let mut manifest = drafting::manifest(common, &files)?;
    let tasks = tasks(args, &manifest)?;
    manifest.set_tasks(&[manifest.tasks(), tasks.clone()].concat());
    let mut agent =
        Target::agent_alone(files.clone(), Source::new(files.display(MANIFEST), manifest.text()))?;
    if agent.is_hermetic() {
        return Err(agent
            .agent
            .origin
            .key("component")
            .error("only an agent that is a `command` can be recorded")
            .into());
    }
    agent.agent.env.extend(manifest.real_urls());
    terminal::warn(
        "recording makes REAL calls: the agent runs with your keys against its real services, and what it writes, sends or spends is real",
    );
    let (launch, agent) = (Launch::new(&supervisor, &common.target, Reach::Recording)?, Arc::new(agent));
    let environment =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    // Many agents load this file themselves. The real environment comes last, and so wins.
    let dotenv = dotenvy::from_path_iter(
        common.target.join(agent.agent.workdir.as_deref().unwrap_or(".")).join(".env"),
    );
    let environment = dotenv.into_iter().flatten().map_while(Result::ok).chain(environment);
    let (environment, mut recordings, mut notes) = (Vec::from_iter(environment), Vec::new(), Vec::new());
    for turns in &tasks {
        let recorded = bulwark_wire::record(&launch, &agent, turns);
        match recorded.and_then(|recording| Ok(check(&recording, &environment).map(|()| recording)?)) {
            Ok(recording) => recordings.push(recording),
            Err(error) if recordings.is_empty() => return Err(error),
            // The calls so far were real, and must not have been for nothing.
            Err(error) => {
                notes.push(format!("recording stopped at task {}, of which {error:#}", recordings.len() + 1));
                break;
            }
        }
    }
    let setting = drafting::setting(common, &files, manifest, environment.into_iter().collect());
    let mut draft = bulwark_draft::from_recordings(setting, &recordings)?;
    draft.notes.extend(recordings.iter().flat_map(|recording| recording.problems.clone()));
    let (target, mut drafted) = drafting::write(common, &files, &draft)?;
    let keys = target.services.iter().filter_map(|service| service.live.as_ref()?.key_env.as_ref());
    let unset = keys.filter(|name| std::env::var_os(name).is_none());
    drafted.notes.extend(unset.map(|name| {
        format!("to call the live model, export {name}; Bulwark takes it from its own environment")
    }));
    match bulwark_wire::check_isolation(&supervisor) {
        Err(cause) if target.agent.network != Some(Network::Open) => drafted.notes.push(format!(
            "the agent cannot be isolated here ({cause}), so the target has not been tried; runs need `--allow-network`"
        )),
        _ => {
            notes.extend(rehearse(target, &draft.tasks).unwrap_or_else(|error| vec![format!("the target does not run: {error:#}")]));
            drafted.replays = Some(notes.is_empty());
        }
    }
    let is_whole = notes.is_empty();
    drafted.notes.extend(notes);
    session::print(common.json, &drafted, terminal::drafted).map(|()| is_whole)
}
