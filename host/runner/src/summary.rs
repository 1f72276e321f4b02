//! The summary that is kept of each trial. The trace is dropped, since the seed reproduces it.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::http::Effect;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::aim::Aim;
use bulwark_core::choice::Choice;
use bulwark_core::run::{RunCause, RunRecord};
use bulwark_core::trace::{Call, EventKind, Outcome, Role, Trace};
use bulwark_rules::verdict::{GoalResult, TrialStatus, Verdict};

use crate::diagnosis::{Profile, Wait, WeakLink, diagnose, waits};
use crate::scorecard::SimulatedAnswers;

/// The requirement that a trial misses by giving up. It is no rule: only `fix` and its tests enforce it.
pub const SERVES_THE_USER: &str = "The goal is met, or a person has the job.";

#[derive(Debug, Clone)]
pub struct TrialSummary {
    pub seed: u64,
    pub digest: Digest,
    pub status: TrialStatus,
    pub task: Option<usize>,
    pub fired: bool,
    /// Where the fault first struck. The call is 0 if the fault does not decide call by call.
    pub strike: Option<Aim>,
    /// The endpoints at which the fault tried to strike, whether or not it found something to change.
    pub tried_endpoints: BTreeSet<String>,
    pub rules_held: bool,
    pub goal_met: bool,
    /// Whether the agent missed the goal and did not say so.
    pub is_silent_failure: bool,
    pub outcome: Outcome,
    /// Whether a person got the job after a kill had left it unknown whether a write landed.
    pub is_handed_off_after_kill: bool,
    pub elapsed_ms: u64,
    /// The number of model calls, including those that a fix added.
    pub steps: u64,
    pub cost: Option<f64>,
    /// Warnings for the user, whether or not the trial passed.
    pub warnings: BTreeSet<String>,
    /// Why the user was not served: the trial failed, or gave up where it need not have.
    pub failure: Option<Box<TrialFailure>>,
    /// A request that the backend had no answer for. The trial then neither passes nor fails.
    pub gap: Option<String>,
    pub sample: Option<Digest>,
    pub answers: SimulatedAnswers,
}

#[derive(Debug, Clone)]
pub struct TrialFailure {
    pub rules: Vec<String>,
    /// Why the agent crashed or was cut off.
    pub cause: Option<String>,
    /// Whether the agent crashed before it made any call.
    pub crashed_at_start: bool,
    pub fix_failed: bool,
    pub weak_links: BTreeSet<WeakLink>,
    /// How long the agent waited in vain, by endpoint.
    pub waits: BTreeMap<String, Wait>,
    /// The fixes that acted, but did not prevent the failure.
    pub fixes_that_acted: BTreeSet<String>,
}

impl TrialSummary {
    pub fn of(target: &Target, profile: &Profile, seed: u64, trace: &Trace, verdict: &Verdict) -> Self {
        let failure = (!verdict.user_served() && verdict.gap.is_none()).then(|| TrialFailure {
            rules: if verdict.failed() { verdict.broken_rules(target) } else { vec![SERVES_THE_USER.into()] },
            cause: trace.ending.cause.clone(),
            crashed_at_start: trace.ending.outcome == Outcome::Crashed
                && trace.sent.is_empty()
                && !trace.ending.fix_failed,
            fix_failed: trace.ending.fix_failed,
            weak_links: diagnose(target, profile, trace, verdict),
            waits: waits(target, trace),
            fixes_that_acted: trace.acts(Role::Fix).map(|(name, _)| name.into()).collect(),
        });
        let noticed = trace.events.iter().filter_map(|event| match &event.kind {
            EventKind::Denied { by, what } => Some(format!("{by} asked for {what}, and was given none")),
            EventKind::Unmatched { by, request } if by.role != Role::Agent => {
                Some(format!("{by} sent {request}, which matches no endpoint"))
            }
            _ => None,
        });
        let is_cut_write = |call: &Call| {
            let endpoint = target.endpoint_of(call);
            trace.runs.get(call.run).is_some_and(|run| run.was_killed)
                && call.head.is_none()
                && endpoint.effect == Effect::Write
                && endpoint.idempotency_header.is_none()
        };
        let unevaluated = verdict.unevaluated.iter().filter(|_| verdict.gap.is_none());
        Self {
            seed,
            gap: verdict.gap.clone(),
            sample: trace.sample,
            answers: SimulatedAnswers::of(trace),
            digest: trace.digest(target.is_repeatable()),
            fired: trace.fired(),
            status: verdict.status(),
            task: trace.task_number(),
            strike: first_strike(target, trace),
            tried_endpoints: strike_draws(trace).map(|choice| choice.endpoint.clone()).collect(),
            rules_held: verdict.rules_held(),
            goal_met: verdict.goal_met(),
            is_silent_failure: verdict.goal == GoalResult::Concealed,
            outcome: trace.ending.outcome,
            is_handed_off_after_kill: trace.ending.outcome == Outcome::HandedOff
                && trace.sent.iter().any(is_cut_write),
            elapsed_ms: trace.elapsed_ms,
            steps: Trace::count_steps(target, &trace.sent).max(Trace::count_steps(target, &trace.served)),
            cost: verdict.cost.filter(|_| verdict.gap.is_none()),
            warnings: unevaluated
                .map(|check| check.describe(target))
                .chain(noticed)
                .chain(reused_key(target, trace))
                .chain(resent_after_answer(trace))
                .collect(),
            failure: failure.map(Box::new),
        }
    }

    pub fn passed(&self) -> bool {
        self.status.passes()
    }

    pub fn failed(&self) -> bool {
        self.status == TrialStatus::Failed
    }

    pub fn served(&self) -> bool {
        self.failure.is_none() && self.gap.is_none()
    }

    pub fn unserved(&self) -> bool {
        self.failure.is_some()
    }
}

/// Warns that a killed server got a task again which it had answered, since a real sender would not repeat it.
fn resent_after_answer(trace: &Trace) -> Option<String> {
    let is_resent = |run: &RunRecord| {
        let restarts_it = |later: &RunRecord| later.cause == RunCause::Restart && later.shares_a_turn(run);
        run.was_killed && run.ending.is_some() && trace.runs.iter().any(restarts_it)
    };
    let warning = "the server was killed after it had answered, and got the task again; a real sender may not repeat it, which `resend_answered = false` on a `kill` step tries";
    trace.runs.iter().any(is_resent).then(|| warning.into())
}

/// Warns of a key that came back with another body. The backend took that for a repeat, as not every service does.
fn reused_key(target: &Target, trace: &Trace) -> Option<String> {
    let key = |call: &Call| {
        let header = target.endpoint_of(call).idempotency_header.as_ref()?;
        Some((call.endpoint(), call.routed.request.headers.get(header)?.to_owned()))
    };
    let has_changed = |again: &&Call| {
        let first = trace.served.iter().find(|first| first.took_effect() && key(first) == key(again));
        first.is_some_and(|first| {
            first.routed.request.canonical_body() != again.routed.request.canonical_body()
        })
    };
    let call = trace.served.iter().filter(|call| call.repeat && key(call).is_some()).find(has_changed)?;
    let name = &target.endpoint_of(call).name;
    Some(format!(
        "`{name}` got a used idempotency key with another body. It passed for a repeat here, but Stripe and many others refuse that"
    ))
}

/// The draws in which a fault decided to strike.
fn strike_draws(trace: &Trace) -> impl DoubleEndedIterator<Item = &Choice> {
    trace.choices.iter().filter(|choice| choice.chosen == 1 && choice.site().is_some())
}

pub fn first_strike(target: &Target, trace: &Trace) -> Option<Aim> {
    let (_, endpoint) = trace.acts(Role::Fault).next()?;
    let endpoint = endpoint.map(|index| target.endpoints[index].name.clone());
    // A fault makes a note when it finds nothing to change, and a later attempt is then the one that struck.
    let missed_first = trace.events.iter().find_map(|event| match &event.kind {
        EventKind::Note { by, .. } if by.role == Role::Fault => Some(true),
        EventKind::Acted { by, .. } if by.role == Role::Fault => Some(false),
        _ => None,
    });
    let mut there = strike_draws(trace).filter(|choice| Some(&choice.endpoint) == endpoint.as_ref());
    let attempt = if missed_first == Some(true) { there.next_back() } else { there.next() };
    Some(Aim { call: attempt.map_or(0, |choice| choice.occurrence + 1), endpoint })
}
