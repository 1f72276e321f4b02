//! Replays a target that was just recorded, and adds the variables that its agent turns out to need.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::files::Files;
use bulwark_common::text::clip;
use bulwark_core::Target;
use bulwark_core::choice::Choices;
use bulwark_core::matching::{TIMES, UUIDS};
use bulwark_core::target::{MANIFEST, Network};
use bulwark_import::{AgentVariable, DraftManifest, DraftTarget};
use bulwark_llm::{LiveModels, LiveOptions, SpendLedger};
use bulwark_native::NetworkAccess;
use bulwark_redact::{Scrubber, without_marks};
use bulwark_rules::verdict::MEETS_GOAL_WITHOUT_FAULT;
use bulwark_runner::{Runner, RunnerOptions};
use bulwark_sandbox::best_isolation;
use bulwark_sim::WasmCompiler;

use crate::{disk, machine, targets};

const TASK_CHARS: usize = 40;
const MASK_HINT: &str = "if that varies from run to run, add it to the service's `mask.fields` or `mask.patterns`, and if it was scrubbed, use `--keep`";
const ROUTE_HINT: &str =
    "if a part of that path varies from run to run, write it as `{id}` in the endpoint's `route`";
const FAILURE_HINT: &str = "if the agent works on a value that was scrubbed, use `--keep`, and if this task is meant to differ, loosen the rule or the `goal`";

#[derive(Default)]
pub struct Verification {
    /// Why a task does not pass.
    pub problems: Vec<String>,
    /// What else the user should know, such as an answer that differs from the recorded one.
    pub notes: Vec<String>,
    /// What ran the tasks, if the target loaded.
    pub runner: Option<Runner>,
}

pub fn verify(target: Target, files: &Files, draft: &DraftTarget) -> Result<Verification> {
    let failure = |error| Verification {
        problems: vec![format!("the target does not run: {error:#}")],
        ..Verification::default()
    };
    let first = replay_tasks(target, draft).unwrap_or_else(failure);
    let added = if first.problems.is_empty() { Vec::new() } else { add_missing_variables(files, draft)? };
    if added.is_empty() {
        return Ok(first);
    }
    let mut second = replay_tasks(targets::load(files)?, draft).unwrap_or_else(failure);
    second.notes.insert(0, format!("the agent needs {} too, so trials get that", added.join(" and ")));
    Ok(second)
}

/// Removes from an answer what differs between any two runs.
fn comparable(answer: &str) -> String {
    let plain = without_marks(&Scrubber::default().text(answer.trim()));
    [&*TIMES, &*UUIDS].iter().fold(plain, |text, pattern| pattern.replace_all(&text, "*").into())
}

/// Quotes where two answers first differ, if they do.
fn difference(real: &str, replayed: &str) -> Option<String> {
    let (real, replayed) = (comparable(real), comparable(replayed));
    let shared = real.chars().zip(replayed.chars()).take_while(|(a, b)| a == b).count();
    let excerpt = |text: &str| {
        clip(&String::from_iter(text.chars().skip(shared.saturating_sub(TASK_CHARS / 2))), 2 * TASK_CHARS)
    };
    (real != replayed).then(|| format!("\"{}\" where it was \"{}\"", excerpt(&replayed), excerpt(&real)))
}

/// Runs each recorded task once, with no fault and no real service.
fn replay_tasks(target: Target, draft: &DraftTarget) -> Result<Verification> {
    let jobs = machine::cores();
    let is_open = target.agent.network == Some(Network::Open);
    let options = RunnerOptions {
        jobs,
        supervisor: machine::own_program()?,
        reach: if is_open { NetworkAccess::Open } else { NetworkAccess::Isolated },
        isolation: best_isolation(&machine::own_program()?)?,
        models: Some(Arc::new(LiveModels::new(LiveOptions {
            offline: Some("this check calls no live model"),
            max_calls: 0,
            ledger: Arc::new(SpendLedger::new(Path::new(""), 0.0)),
            notify: Box::new(|_| {}),
        }))),
        ..RunnerOptions::default()
    };
    let runner =
        Runner::new(machine::simulator_for(Some(jobs as u32), WasmCompiler::ForFewTrials)?, target, options)?;
    let (target, mut result) = (&runner.target, Verification::default());
    let why_real = target.native.as_ref().and_then(|native| native.why_real.as_ref());
    result.notes.extend(why_real.map(|why| format!("the agent runs in real time, since {why}")));
    for (task, answer) in draft.tasks.iter().zip(&draft.answers) {
        let has_recorded_model = |seed: &u64| {
            target.services.iter().flat_map(|service| &service.live).all(|live| live.sample(*seed) == 0)
        };
        let has_task = |seed: &u64| {
            Choices::new(*seed).task(target.tasks.len()).is_some_and(|index| target.tasks[index] == *task)
        };
        let Some(seed) = (0..1 << 24).filter(has_recorded_model).find(has_task) else { continue };
        let (trace, verdict) = runner.run_trial(runner.unchanged(None), seed)?;
        let says = |rule: String| match rule.as_str() {
            MEETS_GOAL_WITHOUT_FAULT => "it misses the goal".into(),
            _ => format!("it breaks \"{rule}\""),
        };
        let broken = verdict.broken_rules(target).into_iter().map(says);
        let hint = match &verdict.gap {
            Some(gap) if gap.contains("matches no endpoint") => ROUTE_HINT,
            Some(_) => MASK_HINT,
            None => FAILURE_HINT,
        };
        let causes: Vec<_> = verdict.gap.iter().cloned().chain(broken).chain(trace.ending.cause).collect();
        let task = clip(&task[0], TASK_CHARS);
        if !causes.is_empty() {
            let causes = causes.join("; ");
            result.problems.push(format!("\"{task}\" does not replay (--seed {seed}): {causes}; {hint}"));
        } else if let Some(difference) = difference(answer, &trace.ending.answer) {
            result.notes.push(format!(
                "THE ANSWER TO \"{task}\" DIFFERS on replay: {difference}; if the agent decides by a value that was scrubbed, such as an age or a domain, record again with `--keep`"
            ));
        }
    }
    Ok(Verification { runner: Some(runner), ..result })
}

/// Bisects `candidates` for a smallest part that is enough beside `given`. All of them together must be.
fn needed(
    given: &[AgentVariable],
    candidates: &[AgentVariable],
    is_enough: &dyn Fn(&[AgentVariable]) -> bool,
) -> Vec<AgentVariable> {
    if candidates.len() <= 1 {
        return candidates.into();
    }
    let (first, second) = candidates.split_at(candidates.len() / 2);
    let beside = |more: &[AgentVariable], candidates| {
        let given = [given, more].concat();
        if is_enough(&given) { Vec::new() } else { needed(&given, candidates, is_enough) }
    };
    let of_second = beside(first, second);
    let of_first =
        if of_second.is_empty() { needed(given, first, is_enough) } else { beside(&of_second, first) };
    [of_first, of_second].concat()
}

/// Adds to the manifest the recorded variables without which the target does not replay, such as one that
/// only a library reads. Returns their names.
fn add_missing_variables(files: &Files, draft: &DraftTarget) -> Result<Vec<String>> {
    let replays_with = |variables: &[AgentVariable]| {
        let Ok(mut target) = targets::load(files) else { return false };
        for AgentVariable { name, value } in variables {
            match value {
                Some(value) => drop(target.agent.env.insert(name.clone(), value.clone())),
                None => target.agent.pass_env.push(name.clone()),
            }
        }
        replay_tasks(target, draft).is_ok_and(|result| result.problems.is_empty())
    };
    // With an open network, a variable could lead the agent to a real service.
    let is_isolated = targets::load(files)?.agent.network != Some(Network::Open);
    let unused = &draft.unused_variables;
    let can_help = is_isolated && !unused.is_empty() && replays_with(unused);
    let Some(folder) = files.folder().filter(|_| can_help) else { return Ok(Vec::new()) };
    let variables = needed(&[], unused, &replays_with);
    let mut manifest = DraftManifest::read(&files.read_source(MANIFEST)?)?;
    variables.iter().for_each(|variable| variable.add_to(&mut manifest));
    disk::write(&folder.join(MANIFEST), manifest.text())?;
    Ok(variables.into_iter().map(|variable| variable.name).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_variables_that_matter_are_found() {
        let all =
            Vec::from_iter((0..20).map(|number| AgentVariable { name: number.to_string(), value: None }));
        for wanted in [&["0"][..], &["19"], &["3", "4", "17"]] {
            let is_enough =
                |given: &[AgentVariable]| wanted.iter().all(|name| given.iter().any(|one| one.name == *name));
            assert_eq!(Vec::from_iter(needed(&[], &all, &is_enough).into_iter().map(|one| one.name)), wanted);
        }
    }

    #[test]
    fn answers_differ_by_more_than_space_around_them() {
        assert_eq!(difference("Refunded.\n", " Refunded."), None);
        assert_eq!(difference("Refunded.", "Refused.").unwrap(), r#""Refused." where it was "Refunded.""#);
    }
}
