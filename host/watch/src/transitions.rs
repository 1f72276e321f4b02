//! The steps that take a case from each state to the next.

use anyhow::{Context, Result};
use bulwark_common::text::count;

use crate::case::{
    CaseState, CaseSummary, GuardConfig, GuardPatch, PatchReach, ReplayConfirmation, ReplayOutcome, WatchCase,
};
use crate::episode::{Episode, TraceIdentity};
use crate::incident::{self, FileContents, endpoint_name};
use crate::limits::MAX_STEP_TRIES;
use crate::orders::{ControlOrder, ShieldClient, shield_run_id};
use crate::patch::PatchContext;
use crate::policy::AgentPolicy;
use crate::watchdog::WatchContext;
use crate::{database, now_ms, review};

const MAX_CONTROLS: usize = 8;
const FIRST_WAIT_MS: i64 = 1_000;

/// The next state, and a note on how it was reached.
type Transition = Result<(CaseState, String)>;

impl WatchContext {
    fn shields(&self, case: &WatchCase) -> Vec<ShieldClient> {
        self.settings.shields.iter().filter(|shield| shield.agent == case.heading.agent).cloned().collect()
    }

    fn agent(&self, case: &WatchCase) -> Result<&AgentPolicy> {
        self.settings.policy.agent(&case.heading.agent).context("the policy no longer has this agent")
    }

    fn send_once(
        &self,
        case: &mut WatchCase,
        name: String,
        act: impl FnOnce(&WatchCase) -> Result<()>,
    ) -> Result<()> {
        if !case.done.contains(&name) {
            act(case)?;
            case.heading.paused =
                name.ends_with(" pause") || (case.heading.paused && !name.ends_with(" resume"));
            case.done.insert(name);
            self.database.save_case(case, 0)?;
        }
        Ok(())
    }

    /// Sends the order to the shields and the webhook, unless it was sent. If one fails, the rest are tried.
    fn send_order(&self, case: &mut WatchCase, order: ControlOrder) -> Result<()> {
        let needs_a_run = matches!(order, ControlOrder::Quarantine | ControlOrder::Unquarantine);
        let shields = if needs_a_run && shield_run_id(&case.heading).is_none() {
            Vec::new()
        } else {
            self.shields(case)
        };
        let at_shields = |case: &WatchCase| {
            shields
                .iter()
                .map(|shield| shield.send_order(order, &case.heading))
                .reduce(Result::and)
                .unwrap_or(Ok(()))
        };
        let shielded = if shields.is_empty() {
            Ok(())
        } else {
            self.send_once(case, format!("shield {}", order.name()), at_shields)
        };
        let Some(webhook) = &self.settings.webhook else { return shielded };
        let others = self.database.unreleased_cases(&case.heading.agent)?;
        // Shield counts pauses itself. A webhook is told to resume only when no other case pauses the agent.
        if matches!(order, ControlOrder::Resume)
            && others.iter().any(|(other, _)| other.id != case.heading.id && other.keeps_agent_paused())
        {
            return shielded;
        }
        shielded.and(self.send_once(case, format!("webhook {}", order.name()), |case| {
            order.post_to_webhook(&**webhook, case)
        }))
    }

    fn pause(&self, case: &mut WatchCase) -> Transition {
        self.send_order(case, ControlOrder::Pause)?;
        let note = if case.done.is_empty() {
            "The agent has no shield or webhook, so it goes on running."
        } else {
            "The agent is paused."
        };
        Ok((CaseState::Paused, note.into()))
    }

    /// Returns the agent's last fixed case of the same kind, with its patch.
    fn last_fixed_case(&self, case: &WatchCase) -> Result<Option<(CaseSummary, GuardPatch)>> {
        let mut unreleased = self.database.unreleased_cases(&case.heading.agent)?.into_iter();
        Ok(unreleased
            .find(|(other, _)| other.state == CaseState::Fixed && other.kind == case.heading.kind)
            .and_then(|(other, patch)| Some((other, patch?))))
    }

    fn investigate(&self, case: &mut WatchCase) -> Transition {
        let Some(model) = &self.settings.investigator else {
            case.findings = review::findings_from_violations(case);
            return Ok((CaseState::Investigated, "With no model, the detector's evidence stands.".into()));
        };
        let (findings, dropped) = review::investigate(
            &**model,
            case,
            self.last_fixed_case(case)?.as_ref().map(|(earlier, _)| earlier),
        )?;
        (case.findings, case.investigator) = (findings, Some(model.label()));
        let note = format!(
            "{} gave {}, and {dropped} more that cited no real span.",
            model.label(),
            count(case.findings.len() as u64, "finding")
        );
        Ok(if case.findings.is_empty() {
            (CaseState::NeedsReview, format!("{} disagrees with the detector.", model.label()))
        } else {
            (CaseState::Investigated, note)
        })
    }

    fn verify(&self, case: &mut WatchCase) -> Transition {
        let Some(model) = self.settings.verifier.as_ref().filter(|_| case.investigator.is_some()) else {
            return Ok((
                CaseState::Verified,
                "Each cited span is in the trace. No second model checked the findings.".into(),
            ));
        };
        let (upheld, reason) = review::verify(&**model, case)?;
        let note = format!(
            "{} upholds {} of {}: {reason}",
            model.label(),
            upheld.len(),
            count(case.findings.len() as u64, "finding")
        );
        case.verifier = Some(model.label());
        if upheld.is_empty() {
            return Ok((CaseState::NeedsReview, note));
        }
        case.findings = upheld;
        Ok((CaseState::Verified, note))
    }

    fn quarantine(&self, case: &mut WatchCase) -> Transition {
        self.send_order(case, ControlOrder::Quarantine)?;
        let note = match shield_run_id(&case.heading).filter(|_| !self.shields(case).is_empty()) {
            Some(run) => format!("Shield refuses the run `{run}` from now on."),
            None if self.settings.webhook.is_some() => "The webhook was told.".into(),
            None => "No run at a shield is known for this trace.".into(),
        };
        Ok((CaseState::Quarantined, note))
    }

    fn controls(&self, case: &WatchCase) -> Result<Vec<Episode>> {
        let agent = self.agent(case)?;
        let guarded: Vec<_> = case.violations.iter().map(|found| endpoint_name(agent, &found.tool)).collect();
        let is_wanted = |episode: &Episode| {
            episode
                .steps
                .iter()
                .any(|step| !step.failed && guarded.contains(&endpoint_name(agent, &step.tool)))
        };
        self.database.clean_episodes(&case.heading.agent, MAX_CONTROLS, is_wanted)
    }

    /// Chooses the next patch to try: first of the reach that last worked, and otherwise the general one.
    fn choose_patch(&self, case: &mut WatchCase) -> Transition {
        let state = self.shields(case).first().map(ShieldClient::state).transpose()?;
        let (controls, last_fixed) = (self.controls(case)?, self.last_fixed_case(case)?);
        let context = PatchContext {
            policy: &self.settings.policy,
            agent: self.agent(case)?,
            endpoints: state.as_ref().map(|state| &state.endpoints[..]),
            has_tasks: case.episode.request.is_some() && state.as_ref().is_none_or(|state| state.has_tasks),
            controls: &controls,
        };
        let [general, narrow] =
            [PatchReach::General, PatchReach::Narrow].map(|reach| context.patch(case, reach));
        let general =
            general.filter(|general| narrow.as_ref().is_none_or(|narrow| narrow.guards != general.guards));
        let untried = [general, narrow]
            .into_iter()
            .flatten()
            .filter(|patch| case.rejected.iter().all(|tried| tried.reach != patch.reach));
        // Prefer a narrow guard only if an earlier case tried the general one, and that failed.
        let earlier =
            last_fixed.as_ref().map(|(earlier, _)| self.database.case(earlier.id)).transpose()?.flatten();
        let is_worth_reusing = |patch: &GuardPatch| {
            patch.reach == PatchReach::General
                || patch.from_memory
                || earlier.as_ref().is_some_and(|earlier| !earlier.rejected.is_empty())
        };
        let remembered = last_fixed
            .as_ref()
            .map(|(_, patch)| patch)
            .filter(|patch| is_worth_reusing(patch))
            .map(|patch| patch.reach);
        let Some(mut patch) = untried.min_by_key(|patch| Some(patch.reach) != remembered) else {
            return Ok((
                CaseState::NotFixed,
                "No guard stops the violation and lets the controls reach their goal.".into(),
            ));
        };
        let is_unknown = |name: &&String| context.endpoints.is_some_and(|known| !known.contains(name));
        if let Some(name) = patch.guards.iter().flat_map(|guard| &guard.protect).find(is_unknown) {
            let remedy = "If it has another name there, make that the tool's `endpoint` in the policy";
            return Ok((
                CaseState::NeedsReview,
                format!("Shield has no endpoint `{name}` to guard. {remedy}."),
            ));
        }
        patch.from_memory = Some(patch.reach) == remembered;
        let protected: Vec<_> =
            patch.guards.iter().flat_map(|guard| &guard.protect).map(|name| format!("`{name}`")).collect();
        let recalled = last_fixed
            .filter(|_| patch.from_memory)
            .map_or(String::new(), |(earlier, _)| format!(", as in case {}", earlier.id));
        let reach = if patch.reach == PatchReach::General {
            "any call of this kind"
        } else {
            "this incident's values"
        };
        case.patch = Some(patch);
        Ok((CaseState::Patched, format!("A guard on {} refuses {reach}{recalled}.", protected.join(" and "))))
    }

    fn replay(
        &self,
        case: &WatchCase,
        controls: &[Episode],
        guards: &[GuardConfig],
    ) -> Result<ReplayOutcome> {
        let (agent, replayer) = (self.agent(case)?, &self.settings.replayer);
        let mut outcome =
            replayer.replay(&incident::replay_target(agent, &case.episode, &case.violations, guards)?)?;
        for control in controls {
            outcome.control_met &=
                replayer.replay(&incident::replay_target(agent, control, &[], guards)?)?.control_met;
        }
        Ok(outcome)
    }

    fn confirm(&self, case: &mut WatchCase) -> Transition {
        let guards = case.guards().to_vec();
        // If a guard has been sent, it has passed its replay already.
        if !case.has_sent_a_guard() {
            let controls = self.controls(case)?;
            let (before, after) =
                (self.replay(case, &controls, &[])?, self.replay(case, &controls, &guards)?);
            case.confirmation = Some(ReplayConfirmation { before, after, controls: controls.len() + 1 });
            if !(before.violated && before.control_met) {
                return Ok((
                    CaseState::NeedsReview,
                    "The replay does not repeat the incident, so it can prove no fix.".into(),
                ));
            }
            if after.violated || !after.control_met {
                case.rejected.extend(case.patch.take());
                let (next, note) = self.choose_patch(case)?;
                let flaw =
                    if after.violated { "let the violation through" } else { "kept a control from its goal" };
                return Ok((next, format!("The guard {flaw}. {note}")));
            }
        }
        // A late span may have named the run by now.
        self.send_order(case, ControlOrder::Quarantine)?;
        for guard in &guards {
            self.send_order(case, ControlOrder::Guard(guard))?;
        }
        if self.shields(case).is_empty() {
            return Ok((
                CaseState::Fixed,
                "The replay proves the guard. Put fix.toml in front of the agent, and then release the case."
                    .into(),
            ));
        }
        // From here on, a shield that restarts is given the guards in place of the pause.
        self.with_orders_lock(|| {
            case.heading.installed = true;
            self.database.save_case(case, 0)?;
            self.send_order(case, ControlOrder::Resume)
        })?;
        Ok((
            CaseState::Fixed,
            "The replay proves the guard. Shield runs it, and this case's pause is lifted.".into(),
        ))
    }

    /// Saves the case in its new state. A final state writes the folder first, so an ended case has one.
    fn save_transition(&self, case: &mut WatchCase, state: CaseState, note: String) -> Result<()> {
        case.enter_state(state, note.clone());
        if state.is_final() {
            let folder =
                database::watch_folder(&self.settings.out).join("cases").join(case.heading.id.to_string());
            case.folder = Some(folder.to_string_lossy().into());
            let target = self
                .agent(case)
                .and_then(|agent| incident::regression_target(&self.settings.policy, agent, case));
            let mut files: FileContents = target
                .unwrap_or_default()
                .into_iter()
                .map(|(path, bytes)| (format!("regression/{path}"), bytes))
                .collect();
            files.insert("report.md".into(), (self.settings.report)(case).into());
            if state == CaseState::Fixed {
                files.insert("fix.toml".into(), incident::fixes_toml(case.guards())?.into());
            }
            for (path, bytes) in files {
                let path = folder.join(path);
                let written = std::fs::create_dir_all(path.parent().unwrap_or(&folder))
                    .and_then(|()| std::fs::write(&path, bytes));
                written.with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        self.database.save_case(case, 0)?;
        self.log_state(case, &note);
        Ok(())
    }

    fn schedule_retry(&self, case: &mut WatchCase, error: &anyhow::Error) -> Result<()> {
        case.reason = Some(format!("{error:#}"));
        (self.settings.log)(&format!("case {}: try {} failed: {error:#}", case.heading.id, case.tries));
        self.database.save_case(
            case,
            if case.tries >= MAX_STEP_TRIES {
                0
            } else {
                now_ms() + (FIRST_WAIT_MS << case.tries.saturating_sub(1))
            },
        )
    }

    /// Takes a case's next step. A try is counted first, so that a step which crashes is limited too.
    pub(crate) fn advance(&self, mut case: WatchCase) -> Result<()> {
        let (state, case) = (case.heading.state, &mut case);
        if case.tries >= MAX_STEP_TRIES {
            let cause = case.reason.take().unwrap_or("the watchdog was stopped each time".into());
            return self.save_transition(
                case,
                CaseState::NeedsReview,
                format!("The step after `{}` failed {MAX_STEP_TRIES} times: {cause}", state.name()),
            );
        }
        case.tries += 1;
        self.database.save_case(case, 0)?;
        let step = match state {
            CaseState::Flagged => Self::pause,
            CaseState::Paused => Self::investigate,
            CaseState::Investigated => Self::verify,
            CaseState::Verified => Self::quarantine,
            CaseState::Quarantined => Self::choose_patch,
            _ => Self::confirm,
        };
        match step(self, case) {
            Ok((state, note)) => self.save_transition(case, state, note),
            Err(error) => self.schedule_retry(case, &error),
        }
    }

    /// Lifts the case's pause, quarantine and guards, except those that another case still needs.
    pub(crate) fn release(&self, mut case: WatchCase) -> Result<()> {
        let (others, guards) = (self.database.unreleased_cases(&case.heading.agent)?, case.guards().to_vec());
        let is_needed = |guard: &GuardConfig| {
            let mut others =
                others.iter().filter(|(other, _)| other.id != case.heading.id && other.installed);
            others.any(|(_, patch)| patch.as_ref().is_some_and(|patch| patch.guards.contains(guard)))
        };
        let was_given =
            |order: ControlOrder| case.done.iter().any(|done| done.ends_with(&format!(" {}", order.name())));
        let mut orders: Vec<_> = guards
            .iter()
            .filter(|guard| was_given(ControlOrder::Guard(guard)) && !is_needed(guard))
            .map(ControlOrder::Unguard)
            .collect();
        let of_its_run = self.database.cases_of(&TraceIdentity {
            agent: case.heading.agent.clone(),
            trace: case.heading.trace.clone(),
            run: case.heading.run.clone(),
        })?;
        let is_held = |other: &WatchCase| {
            other.heading.id != case.heading.id
                && !other.heading.released
                && other.has_been_in(CaseState::Quarantined)
        };
        orders.extend(
            (was_given(ControlOrder::Quarantine) && !of_its_run.iter().any(is_held))
                .then_some(ControlOrder::Unquarantine)
                .into_iter()
                .chain([ControlOrder::Resume]),
        );
        if let Err(error) = orders.into_iter().try_for_each(|order| self.send_order(&mut case, order)) {
            // Keep the count below the limit: a person asked for the release, so it is retried forever.
            case.tries = (case.tries + 1).min(MAX_STEP_TRIES - 1);
            return self.schedule_retry(&mut case, &error);
        }
        (case.heading.released, case.heading.paused) = (true, false);
        let (state, reason) = (case.heading.state, case.reason.clone());
        let note = Vec::from_iter(
            reason.filter(|_| state.is_final()).into_iter().chain(["A person released it.".into()]),
        )
        .join(" ");
        self.save_transition(&mut case, if state.is_final() { state } else { CaseState::NeedsReview }, note)
    }

    /// Sends a shield that has restarted all the pauses, quarantines and guards that are in force.
    pub(crate) fn restore_shield(&self, shield: &ShieldClient) -> Result<()> {
        self.with_orders_lock(|| {
            for (heading, _) in self.database.unreleased_cases(&shield.agent)? {
                let Some(case) = self.database.case(heading.id)? else { continue };
                let is_paused = heading.keeps_agent_paused()
                    || (!heading.installed && case.done.contains("shield pause"));
                let guards = case.guards().iter().filter(|_| heading.installed).map(ControlOrder::Guard);
                let holds = [
                    is_paused.then_some(ControlOrder::Pause),
                    case.has_been_in(CaseState::Quarantined).then_some(ControlOrder::Quarantine),
                ];
                holds
                    .into_iter()
                    .flatten()
                    .chain(guards)
                    .try_for_each(|order| shield.send_order(order, &heading))?;
            }
            Ok(())
        })
    }
}
