//! The steps that take a case from each state to the next.

use anyhow::{Context, Result};
use bulwark_common::atomic;
use bulwark_common::text::count;
use itertools::Itertools;

use crate::case::CaseState::{self, *};
use crate::case::PatchReach::{General, Narrow};
use crate::case::{
    CaseSummary, ControlOrder, GuardConfig, GuardPatch, ReplayConfirmation, ReplayOutcome, WatchCase,
};
use crate::clock::now_ms;
use crate::context::WatchContext;
use crate::episode::{Episode, ToolStep};
use crate::incident::{self, endpoint_name, replay_target};
use crate::limits::MAX_STEP_TRIES;
use crate::orders::shield_run_id;
use crate::patch::PatchContext;
use crate::policy::AgentPolicy;
use crate::{database, review};

const MAX_CONTROLS: usize = 8;
const FIRST_WAIT_MS: i64 = 1_000;

/// The next state, and a note on how it was reached.
type Transition = Result<(CaseState, String)>;

fn enter(state: CaseState, note: impl Into<String>) -> Transition {
    Ok((state, note.into()))
}

impl WatchContext {
    fn agent(&self, case: &WatchCase) -> Result<&AgentPolicy> {
        self.options.policy.agent(&case.heading.agent).context("the policy no longer has this agent")
    }

    fn pause(&self, case: &mut WatchCase) -> Transition {
        self.send_order(case, ControlOrder::Pause)?;
        if case.done.is_empty() {
            return enter(Paused, "The agent has no shield or webhook, so it goes on running.");
        }
        enter(Paused, "The agent is paused.")
    }

    /// Returns the agent's last fixed case of the same kind, with its patch.
    fn last_fixed_case(&self, case: &WatchCase) -> Result<Option<(CaseSummary, GuardPatch)>> {
        let mut unreleased = self.database.unreleased_cases(&case.heading.agent)?.into_iter();
        let last = unreleased.find(|(other, _)| other.state == Fixed && other.kind == case.heading.kind);
        Ok(last.and_then(|(other, patch)| Some((other, patch?))))
    }

    fn investigate(&self, case: &mut WatchCase) -> Transition {
        let Some(model) = self.options.investigator.as_deref() else {
            case.findings = review::findings_from_violations(case);
            return enter(Investigated, "With no model, the detector's evidence stands.");
        };
        let earlier = self.last_fixed_case(case)?.map(|(earlier, _)| earlier.summary);
        let (findings, dropped) = review::investigate(model, case, earlier)?;
        let (label, given) = (model.label(), count(findings.len() as u64, "finding"));
        (case.findings, case.investigator) = (findings, Some(label.clone()));
        if case.findings.is_empty() {
            return enter(NeedsReview, format!("{label} disagrees with the detector."));
        }
        enter(Investigated, format!("{label} gave {given}, and {dropped} more that cited no real span."))
    }

    fn verify(&self, case: &mut WatchCase) -> Transition {
        let Some(model) = self.options.verifier.as_deref().filter(|_| case.investigator.is_some()) else {
            return enter(Verified, "Each cited span is in the trace. No second model checked the findings.");
        };
        let (upheld, reason) = review::verify(model, case)?;
        let given = count(case.findings.len() as u64, "finding");
        let note = format!("{} upholds {} of {given}: {reason}", model.label(), upheld.len());
        case.verifier = Some(model.label());
        if upheld.is_empty() {
            return enter(NeedsReview, note);
        }
        case.findings = upheld;
        enter(Verified, note)
    }

    fn quarantine(&self, case: &mut WatchCase) -> Transition {
        self.send_order(case, ControlOrder::Quarantine)?;
        match shield_run_id(&case.heading).filter(|_| !self.shields(case).is_empty()) {
            Some(run) => enter(Quarantined, format!("Shield refuses the run `{run}` from now on.")),
            None if self.options.webhook.is_some() => enter(Quarantined, "The webhook was told."),
            None => enter(Quarantined, "No run at a shield is known for this trace."),
        }
    }

    /// Returns the agent's latest clean runs that used a tool which the case is about.
    fn controls(&self, case: &WatchCase) -> Result<Vec<Episode>> {
        let agent = self.agent(case)?;
        let guarded: Vec<_> = case.violations.iter().map(|found| endpoint_name(agent, &found.tool)).collect();
        let is_guarded =
            |step: &ToolStep| !step.failed && guarded.contains(&endpoint_name(agent, &step.tool));
        self.database
            .clean_episodes(&case.heading.agent, MAX_CONTROLS, |run| run.steps.iter().any(is_guarded))
    }

    /// Returns the id and the patch of the last case of this kind, if its reach should be tried first.
    fn patch_to_reuse(&self, case: &WatchCase) -> Result<Option<(i64, GuardPatch)>> {
        let Some((earlier, patch)) = self.last_fixed_case(case)? else { return Ok(None) };
        // Prefer a narrow guard only if an earlier case tried the general one, and that failed.
        let had_a_failure = self.database.case(earlier.id)?.is_some_and(|case| !case.rejected.is_empty());
        Ok((patch.reach == General || patch.from_memory || had_a_failure).then_some((earlier.id, patch)))
    }

    /// Chooses the next patch to try: first of the reach that last worked, and otherwise the general one.
    fn choose_patch(&self, case: &mut WatchCase) -> Transition {
        let state = self.shields(case).first().map(|shield| shield.state()).transpose()?;
        let context = PatchContext {
            policy: &self.options.policy,
            agent: self.agent(case)?,
            endpoints: state.as_ref().map(|state| &state.endpoints[..]),
            has_tasks: case.episode.request.is_some() && state.as_ref().is_none_or(|state| state.has_tasks),
            controls: &self.controls(case)?,
        };
        let (general, narrow) = (context.patch(case, General), context.patch(case, Narrow));
        let general = general.filter(|own| narrow.as_ref().is_none_or(|narrow| narrow.guards != own.guards));
        let is_untried = |patch: &GuardPatch| case.rejected.iter().all(|tried| tried.reach != patch.reach);
        let earlier = self.patch_to_reuse(case)?;
        let worked_in =
            |patch: &GuardPatch| Some(earlier.as_ref().filter(|(_, own)| own.reach == patch.reach)?.0);
        let untried = general.into_iter().chain(narrow).filter(is_untried);
        let Some(mut patch) = untried.min_by_key(|patch| worked_in(patch).is_none()) else {
            return enter(NotFixed, "No guard stops the violation and lets the controls reach their goal.");
        };
        let protected = || patch.guards.iter().flat_map(|guard| &guard.protect);
        if let Some(name) = protected().find(|name| !context.has_endpoint(name)) {
            let remedy = "If it has another name there, make that the tool's `endpoint` in the policy";
            return enter(NeedsReview, format!("Shield has no endpoint `{name}` to guard. {remedy}."));
        }
        let protected = protected().map(|name| format!("`{name}`")).join(" and ");
        let recalled = worked_in(&patch).map_or(String::new(), |id| format!(", as in case {id}"));
        let reach = if patch.reach == General { "any call of this kind" } else { "this incident's values" };
        patch.from_memory = worked_in(&patch).is_some();
        case.patch = Some(patch);
        enter(Patched, format!("A guard on {protected} refuses {reach}{recalled}."))
    }

    fn replay(
        &self,
        case: &WatchCase,
        controls: &[Episode],
        guards: &[GuardConfig],
    ) -> Result<ReplayOutcome> {
        let (agent, replayer) = (self.agent(case)?, &self.options.replayer);
        let mut outcome = replayer.replay(&replay_target(agent, &case.episode, &case.violations, guards)?)?;
        for control in controls {
            outcome.control_met &= replayer.replay(&replay_target(agent, control, &[], guards)?)?.control_met;
        }
        Ok(outcome)
    }

    fn confirm(&self, case: &mut WatchCase) -> Transition {
        let guards = case.guards().to_vec();
        // If a guard has been sent, it has passed its replay already.
        if !case.has_sent_a_guard() {
            let controls = self.controls(case)?;
            let before = self.replay(case, &controls, &[])?;
            let after = self.replay(case, &controls, &guards)?;
            case.confirmation = Some(ReplayConfirmation { before, after, controls: controls.len() + 1 });
            if !(before.violated && before.control_met) {
                return enter(
                    NeedsReview,
                    "The replay does not repeat the incident, so it can prove no fix.",
                );
            }
            if after.violated || !after.control_met {
                case.rejected.extend(case.patch.take());
                let (next, note) = self.choose_patch(case)?;
                let flaw =
                    if after.violated { "let the violation through" } else { "kept a control from its goal" };
                return enter(next, format!("The guard {flaw}. {note}"));
            }
        }
        // A late span may have named the run by now.
        self.send_order(case, ControlOrder::Quarantine)?;
        guards.iter().try_for_each(|guard| self.send_order(case, ControlOrder::Guard(guard)))?;
        if self.shields(case).is_empty() {
            let advice = "Put fix.toml in front of the agent, and then release the case.";
            return enter(Fixed, format!("The replay proves the guard. {advice}"));
        }
        // From here on, a shield that restarts is given the guards in place of the pause.
        let _held = self.shared.orders_lock.lock();
        case.heading.installed = true;
        self.database.save_case(case, 0)?;
        self.send_order(case, ControlOrder::Resume)?;
        enter(Fixed, "The replay proves the guard. Shield runs it, and this case's pause is lifted.")
    }

    /// Writes the case's regression target, its report and, if it is fixed, its guards.
    fn write_folder(&self, case: &mut WatchCase) -> Result<()> {
        let folder =
            database::watch_folder(&self.options.out).join("cases").join(case.heading.id.to_string());
        case.folder = Some(folder.to_string_lossy().into());
        let write = |file: &str, bytes: &[u8]| {
            let path = folder.join(file);
            atomic::write(&path, bytes).with_context(|| format!("cannot write {}", path.display()))
        };
        if case.heading.state == Fixed {
            write("fix.toml", incident::fixes_toml(case.guards())?.as_bytes())?;
        }
        let target =
            self.agent(case).and_then(|agent| incident::regression_target(&self.options.policy, agent, case));
        for (file, bytes) in target.unwrap_or_default() {
            write(&format!("regression/{file}"), &bytes)?;
        }
        write("report.md", (self.options.report)(case, &self.options.out).as_bytes())
    }

    /// Saves the case in its new state. A final state writes the folder first, so an ended case has one.
    fn save_transition(&self, case: &mut WatchCase, state: CaseState, note: String) -> Result<()> {
        case.enter_state(state, note.clone());
        if state.is_final() {
            self.write_folder(case)?;
        }
        self.database.save_case(case, 0)?;
        self.log_state(&case.heading, &note);
        Ok(())
    }

    fn schedule_retry(&self, case: &mut WatchCase, error: &anyhow::Error) -> Result<()> {
        case.reason = Some(format!("{error:#}"));
        self.log(format!("case {}: try {} failed: {error:#}", case.heading.id, case.tries));
        let wait_ms = FIRST_WAIT_MS << case.tries.saturating_sub(1);
        self.database.save_case(case, if case.tries >= MAX_STEP_TRIES { 0 } else { now_ms() + wait_ms })
    }

    /// Takes a case's next step. A try is counted first, so that a step which crashes is limited too.
    /// The wait between tries starts at a second and doubles. After the last, the case needs review.
    pub fn advance(&self, case: &mut WatchCase) -> Result<()> {
        let state = case.heading.state;
        if case.tries >= MAX_STEP_TRIES {
            let cause = case.reason.take().unwrap_or("the watchdog was stopped each time".into());
            let note = format!("The step after `{state}` failed {MAX_STEP_TRIES} times: {cause}");
            return self.save_transition(case, NeedsReview, note);
        }
        case.tries += 1;
        self.database.save_case(case, 0)?;
        let transition = match state {
            Flagged => self.pause(case),
            Paused => self.investigate(case),
            Investigated => self.verify(case),
            Verified => self.quarantine(case),
            Quarantined => self.choose_patch(case),
            _ => self.confirm(case),
        };
        match transition {
            Ok((state, note)) => self.save_transition(case, state, note),
            Err(error) => self.schedule_retry(case, &error),
        }
    }

    /// Lifts the case's pause, quarantine and guards, and ends it.
    pub fn release(&self, case: &mut WatchCase) -> Result<()> {
        let before = case.clone();
        let orders = self.lifting_orders(&before)?;
        if let Err(error) = orders.into_iter().try_for_each(|order| self.send_order(case, order)) {
            // Keep the count below the limit: a person asked for the release, so it is retried forever.
            case.tries = (case.tries + 1).min(MAX_STEP_TRIES - 1);
            return self.schedule_retry(case, &error);
        }
        (case.heading.released, case.heading.release_pending, case.heading.paused) = (true, false, false);
        let note = if case.heading.false_alarm {
            "A person released it as a false alarm."
        } else {
            "A person released it."
        };
        let state = before.heading.state;
        let reason = before.reason.filter(|_| state.is_final()).map_or(String::new(), |reason| reason + " ");
        let state = if state.is_final() { state } else { NeedsReview };
        self.save_transition(case, state, reason + note)
    }
}
