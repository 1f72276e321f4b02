//! An agent's usual answers on success. A missed goal that comes with such an answer is a silent failure.
//!
//! The clean trials that give these answers have fixed seeds, so a replay reads an answer as the run did.

use anyhow::Result;
use bulwark_common::seed;
use bulwark_core::Target;
use bulwark_core::choice::Choices;
use bulwark_core::trace::Trace;
use bulwark_rules::verdict::Verdict;
use parking_lot::Mutex;

/// How many clean trials are run to find a task's usual answers. A native agent stops at one success.
const CLEAN_TRIALS: usize = 4;

/// One stack's usual answers to each task, found when they are first needed.
pub(crate) struct UsualAnswers(Vec<Mutex<Option<Vec<String>>>>);

/// Yields seeds that draw this task and cost nothing, since they use sample 0, the model's recording.
pub fn clean_seeds(
    target: &Target,
    base: u64,
    purpose: &str,
    task: Option<usize>,
) -> impl Iterator<Item = u64> {
    let is_recorded = |seed: &u64| {
        target.services.iter().filter_map(|service| service.live.as_ref()).all(|live| live.sample(*seed) == 0)
    };
    let has_task = move |seed: &u64| task.is_none() || Choices::new(*seed).task(target.tasks.len()) == task;
    (0..).map(move |number| seed::derive(base, purpose, number)).filter(is_recorded).filter(has_task)
}

impl UsualAnswers {
    pub fn new(target: &Target) -> Self {
        Self((0..target.tasks.len().max(1)).map(|_| Mutex::default()).collect())
    }

    /// Returns the usual answers to a task. The seeds are fixed, so a replay reads an answer as the run did.
    pub fn for_task(
        &self,
        target: &Target,
        task: Option<usize>,
        run_clean: impl Fn(u64) -> Result<Trace>,
    ) -> Result<Vec<String>> {
        let mut known = self.0[task.unwrap_or_default()].lock();
        if let Some(answers) = &*known {
            return Ok(answers.clone());
        }

        let mut answers = Vec::new();
        for seed in clean_seeds(target, 0, "usual answer", task).take(CLEAN_TRIALS) {
            let trace = run_clean(seed)?;
            if Verdict::of(target, &trace).goal_met() {
                answers.push(trace.answers());
                if !target.has_cheap_trials() {
                    break;
                }
            }
        }
        Ok(known.insert(answers).clone())
    }
}
