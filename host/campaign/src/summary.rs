//! What is kept of a trial. Its trace is not, since the seed gives that back.

use std::collections::BTreeSet;

use anyhow::Result;
use bulwark_core::Target;
use bulwark_core::seed::Digest;
use bulwark_core::trace::{Happening, Outcome, Role, Trace};
use bulwark_core::verdict::Verdict;

use crate::Arena;
use crate::arena::Bout;
use crate::event::Event;
use crate::red::{Profile, WeakLink, diagnose};

#[derive(Debug, Clone)]
pub struct Summary {
    pub seed: u64,
    pub digest: Digest,
    pub fired: bool,
    pub goal_met: bool,
    pub outcome: Outcome,
    pub elapsed_ms: u64,
    /// Model calls, including those that a fix added.
    pub steps: u64,
    pub cost: Option<f64>,
    /// Things that the user should hear of, whether or not the trial passed.
    pub warnings: BTreeSet<String>,
    pub failure: Option<Box<Failure>>,
    /// A request that the backend had no answer for. The trial then has no failure, and has not passed.
    pub gap: Option<String>,
    pub sample: Option<Digest>,
}

#[derive(Debug, Clone)]
pub struct Failure {
    pub rules: Vec<String>,
    /// Why the agent crashed or was cut off.
    pub cause: Option<String>,
    pub fix_failed: bool,
    pub weak_links: BTreeSet<WeakLink>,
    /// The fixes that stepped in, to no avail.
    pub fixes_that_acted: BTreeSet<String>,
}

impl Summary {
    pub fn of(target: &Target, profile: &Profile, seed: u64, trace: &Trace, verdict: &Verdict) -> Self {
        let failure = verdict.failed().then(|| Failure {
            rules: verdict.broken_rules(target),
            cause: trace.ending.cause.clone(),
            fix_failed: trace.ending.fix_failed,
            weak_links: diagnose(target, profile, trace),
            fixes_that_acted: trace.acts(Role::Fix).map(|(name, _)| name.into()).collect(),
        });
        let noticed = trace.events.iter().filter_map(|event| match &event.happening {
            Happening::Denied { by, what } => Some(format!("{by} asked for {what}, and was given none")),
            Happening::Unmatched { by, request } if by.role != Role::Agent => {
                Some(format!("{by} sent {request}, which matches no endpoint"))
            }
            _ => None,
        });
        let unevaluated = verdict.unevaluated.iter().filter(|_| verdict.gap.is_none());
        Self {
            seed,
            gap: verdict.gap.clone(),
            sample: trace.sample,
            digest: trace.digest(target.is_hermetic()),
            fired: trace.fired(),
            goal_met: verdict.goal_met && verdict.gap.is_none(),
            outcome: trace.ending.outcome,
            elapsed_ms: trace.elapsed_ms,
            steps: Trace::steps(target, &trace.sent).max(Trace::steps(target, &trace.served)),
            cost: verdict.cost.filter(|_| verdict.gap.is_none()),
            warnings: unevaluated.map(|check| check.describe(target)).chain(noticed).collect(),
            failure: failure.map(Box::new),
        }
    }

    pub fn passed(&self) -> bool {
        self.failure.is_none() && self.gap.is_none()
    }

    pub fn failed(&self) -> bool {
        self.failure.is_some()
    }
}

impl Arena {
    /// Announces a batch of trials, runs it, and summarises each.
    pub fn summaries(
        &self,
        purpose: &str,
        bout: Bout,
        profile: &Profile,
        seeds: &[u64],
    ) -> Result<Vec<Summary>> {
        self.emit(Event::Batch { purpose, fault: bout.fault_name(), trials: seeds.len() as u64 });
        self.trials(bout, seeds, |seed, trace, verdict| {
            Ok(Summary::of(&self.target, profile, seed, trace, verdict))
        })
    }
}
