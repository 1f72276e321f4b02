//! Tries what `record` has written, and adds the variables that the agent turns out to need.

use std::sync::Arc;

use anyhow::Result;
use bulwark_common::files::Files;
use bulwark_common::text::clip;
use bulwark_core::Target;
use bulwark_core::choice::Choices;
use bulwark_core::matching::{TIMES, UUIDS};
use bulwark_core::target::{MANIFEST, Network};
use bulwark_import::{AgentVariable, DraftManifest, DraftTarget};
use bulwark_native::NetworkAccess;
use bulwark_redact::{Scrubber, without_marks};
use bulwark_rules::verdict::MEETS_GOAL_WITHOUT_FAULT;
use bulwark_runner::runner::TrialSpec;
use bulwark_runner::{Runner, RunnerOptions};

use crate::{disk, drafting, session};

const TASK_CHARS: usize = 40;

#[derive(Default)]
pub struct Rehearsal {
    /// Why a task does not pass.
    pub problems: Vec<String>,
    /// One for each task that passes with another answer than it really got.
    pub notes: Vec<String>,
}

/// An answer without what differs in any two runs.
fn comparable(answer: &str) -> String {
    let plain = without_marks(&Scrubber::default().text(answer.trim()));
    [&*TIMES, &*UUIDS].iter().fold(plain, |text, pattern| pattern.replace_all(&text, "*").into())
}

/// Says where the two answers part, if they do.
fn difference(real: &str, replayed: &str) -> Option<String> {
    let (real, replayed) = (comparable(real), comparable(replayed));
    let shared = real.chars().zip(replayed.chars()).take_while(|(a, b)| a == b).count();
    let excerpt = |text: &str| {
        clip(&String::from_iter(text.chars().skip(shared.saturating_sub(TASK_CHARS / 2))), 2 * TASK_CHARS)
    };
    (real != replayed).then(|| format!("\"{}\" where it was \"{}\"", excerpt(&replayed), excerpt(&real)))
}

/// Runs each recorded task once more, against the target alone.
pub fn rehearse(target: Target, draft: &DraftTarget) -> Result<Rehearsal> {
    let settings = RunnerOptions {
        jobs: 1,
        faults: Vec::new(),
        groups: Vec::new(),
        supervisor: session::own_program()?,
        reach: if target.agent.network == Some(Network::Open) {
            NetworkAccess::Open
        } else {
            NetworkAccess::Isolated
        },
        mounts: None,
        models: Some(Arc::new(crate::outside::offline_models("this check calls no live model"))),
        rebuild: Box::new(|_, _| Ok(())),
        model_code: Default::default(),
        trials_run: Arc::default(),
        observer: Box::new(|_| {}),
    };
    let (runner, mut rehearsal) =
        (Runner::new(session::simulator()?, target, settings)?, Rehearsal::default());
    let target = &runner.target;
    for (task, answer) in draft.tasks.iter().zip(&draft.answers) {
        let has_recorded_model = |seed: &u64| {
            target.services.iter().flat_map(|service| &service.live).all(|live| live.sample(*seed) == 0)
        };
        let has_task = |seed: &u64| {
            Choices::new(*seed).task(target.tasks.len()).is_some_and(|index| target.tasks[index] == *task)
        };
        let Some(seed) = (0..1 << 24).filter(has_recorded_model).find(has_task) else { continue };
        let (trace, verdict) =
            runner.run_trial(TrialSpec { stack: &runner.original_stack, fault: None }, seed)?;
        let says = |rule: String| match rule.as_str() {
            MEETS_GOAL_WITHOUT_FAULT => "it misses the goal".into(),
            _ => format!("it breaks \"{rule}\""),
        };
        let broken = verdict.broken_rules(target).into_iter().map(says);
        let remedy = match verdict.gap {
            Some(_) => {
                "if that varies from run to run, add it to the service's `mask.fields` or `mask.patterns`, and if it was scrubbed, use `--keep`"
            }
            None => {
                "if the agent works on a value that was scrubbed, use `--keep`, and if this task is meant to differ, loosen the rule or the `goal`"
            }
        };
        let all: Vec<_> = verdict.gap.iter().cloned().chain(broken).chain(trace.ending.cause).collect();
        let task = clip(&task[0], TASK_CHARS);
        if !all.is_empty() {
            rehearsal
                .problems
                .push(format!("\"{task}\" does not replay (--seed {seed}): {}; {remedy}", all.join("; ")));
        } else if let Some(difference) = difference(answer, &trace.ending.answer) {
            rehearsal.notes.push(format!(
                "THE ANSWER TO \"{task}\" DIFFERS on replay: {difference}; if the agent decides by a value that was scrubbed, such as an age or a domain, record again with `--keep`"
            ));
        }
    }
    Ok(rehearsal)
}

/// A smallest part of `candidates` that is enough beside `given`, where all of them together are.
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

/// For a target that does not replay. If it does with more of the variables that it was recorded with, such as one
/// that only a library reads, those are added to the manifest. Returns their names.
pub fn add_missing_variables(files: &Files, draft: &DraftTarget) -> Result<Vec<String>> {
    let replays_with = |variables: &[AgentVariable]| {
        let with = |mut target: Target| {
            for AgentVariable { name, value } in variables {
                match value {
                    Some(value) => drop(target.agent.env.insert(name.clone(), value.clone())),
                    None => target.agent.pass_env.push(name.clone()),
                }
            }
            rehearse(target, draft)
        };
        drafting::load(files).and_then(with).is_ok_and(|rehearsal| rehearsal.problems.is_empty())
    };
    // With an open network, a variable could lead the agent to a real service.
    let is_isolated = drafting::load(files)?.agent.network != Some(Network::Open);
    let Some(folder) = files.folder().filter(|_| {
        is_isolated && !draft.unused_variables.is_empty() && replays_with(&draft.unused_variables)
    }) else {
        return Ok(Vec::new());
    };
    let (variables, mut manifest) = (
        needed(&[], &draft.unused_variables, &replays_with),
        DraftManifest::read(&files.read_source(MANIFEST)?)?,
    );
    variables.iter().for_each(|variable| variable.add_to(&mut manifest));
    disk::write(&folder.join(MANIFEST), manifest.text().as_bytes())?;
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
}
