//! The steps that take a case from each state to the next.

use anyhow::{Context, Result};
use bulwark_common::limits::MAX_STEP_TRIES;
use bulwark_common::text::count;

use crate::case::{Case, Confirmation, Guard, Heading, Patch, Played, Reach, State};
use crate::episode::{Episode, Whose};
use crate::incident::{self, Files, endpoint};
use crate::orders::{Order, Shield, run_at_shield};
use crate::patch::Ground;
use crate::policy::Agent;
use crate::watchdog::Desk;
use crate::{casebook, now_ms, review};

const CONTROLS: usize = 8;
const FIRST_WAIT_MS: i64 = 1_000;

/// The next state, and a note on how it was reached.
type Next = Result<(State, String)>;

impl Desk {
    fn shields(&self, case: &Case) -> Vec<Shield> {
        self.settings.shields.iter().filter(|shield| shield.agent == case.heading.agent).cloned().collect()
    }

    fn agent(&self, case: &Case) -> Result<&Agent> {
        self.settings.policy.agent(&case.heading.agent).context("the policy no longer has this agent")
    }

    fn once(&self, case: &mut Case, name: String, act: impl FnOnce(&Case) -> Result<()>) -> Result<()> {
        if !case.done.contains(&name) {
            act(case)?;
            case.heading.paused =
                name.ends_with(" pause") || (case.heading.paused && !name.ends_with(" resume"));
            case.done.insert(name);
            self.book.save(case, 0)?;
        }
        Ok(())
    }

    /// Sends the order to the shields and the webhook, unless it was sent. If one fails, the rest are tried.
    fn give(&self, case: &mut Case, order: Order) -> Result<()> {
        let needs_a_run = matches!(order, Order::Quarantine | Order::Unquarantine);
        let shields = if needs_a_run && run_at_shield(&case.heading).is_none() {
            Vec::new()
        } else {
            self.shields(case)
        };
        let at_shields = |case: &Case| {
            shields
                .iter()
                .map(|shield| shield.carry_out(order, &case.heading))
                .reduce(Result::and)
                .unwrap_or(Ok(()))
        };
        let shielded = if shields.is_empty() {
            Ok(())
        } else {
            self.once(case, format!("shield {}", order.name()), at_shields)
        };
        let Some(webhook) = &self.settings.webhook else { return shielded };
        let others = self.book.standing(&case.heading.agent)?;
        // Shield counts pauses itself. A webhook is told to resume only when no other case pauses the agent.
        if matches!(order, Order::Resume)
            && others.iter().any(|(other, _)| other.id != case.heading.id && other.holds_the_agent())
        {
            return shielded;
        }
        shielded
            .and(self.once(case, format!("webhook {}", order.name()), |case| order.post(&**webhook, case)))
    }

    fn pause(&self, case: &mut Case) -> Next {
        self.give(case, Order::Pause)?;
        let note = if case.done.is_empty() {
            "The agent has no shield or webhook, so it goes on running."
        } else {
            "The agent is paused."
        };
        Ok((State::Paused, note.into()))
    }

    /// Returns the agent's last fixed case of the same kind, with its patch.
    fn memory(&self, case: &Case) -> Result<Option<(Heading, Patch)>> {
        let mut standing = self.book.standing(&case.heading.agent)?.into_iter();
        Ok(standing
            .find(|(other, _)| other.state == State::Fixed && other.kind == case.heading.kind)
            .and_then(|(other, patch)| Some((other, patch?))))
    }

    fn investigate(&self, case: &mut Case) -> Next {
        let Some(model) = &self.settings.investigator else {
            case.findings = review::detectors_findings(case);
            return Ok((State::Investigated, "With no model, the detector's evidence stands.".into()));
        };
        let (findings, dropped) =
            review::investigate(&**model, case, self.memory(case)?.as_ref().map(|(earlier, _)| earlier))?;
        (case.findings, case.investigator) = (findings, Some(model.label()));
        let note = format!(
            "{} gave {}, and {dropped} more that cited no real span.",
            model.label(),
            count(case.findings.len() as u64, "finding")
        );
        Ok(if case.findings.is_empty() {
            (State::NeedsReview, format!("{} disagrees with the detector.", model.label()))
        } else {
            (State::Investigated, note)
        })
    }

    fn verify(&self, case: &mut Case) -> Next {
        let Some(model) = self.settings.verifier.as_ref().filter(|_| case.investigator.is_some()) else {
            return Ok((
                State::Verified,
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
            return Ok((State::NeedsReview, note));
        }
        case.findings = upheld;
        Ok((State::Verified, note))
    }

    fn quarantine(&self, case: &mut Case) -> Next {
        self.give(case, Order::Quarantine)?;
        let note = match run_at_shield(&case.heading).filter(|_| !self.shields(case).is_empty()) {
            Some(run) => format!("Shield refuses the run `{run}` from now on."),
            None if self.settings.webhook.is_some() => "The webhook was told.".into(),
            None => "No run at a shield is known for this trace.".into(),
        };
        Ok((State::Quarantined, note))
    }

    fn controls(&self, case: &Case) -> Result<Vec<Episode>> {
        let agent = self.agent(case)?;
        let guarded: Vec<_> = case.violations.iter().map(|found| endpoint(agent, &found.tool)).collect();
        let is_wanted = |episode: &Episode| {
            episode.steps.iter().any(|step| !step.failed && guarded.contains(&endpoint(agent, &step.tool)))
        };
        self.book.clean_episodes(&case.heading.agent, CONTROLS, is_wanted)
    }

    /// Chooses the next patch to try: first of the reach that last worked, and otherwise the general one.
    fn patch(&self, case: &mut Case) -> Next {
        let state = self.shields(case).first().map(Shield::state).transpose()?;
        let (controls, memory) = (self.controls(case)?, self.memory(case)?);
        let ground = Ground {
            policy: &self.settings.policy,
            agent: self.agent(case)?,
            endpoints: state.as_ref().map(|state| &state.endpoints[..]),
            has_tasks: case.episode.request.is_some() && state.as_ref().is_none_or(|state| state.has_tasks),
            controls: &controls,
        };
        let [general, narrow] = [Reach::General, Reach::Narrow].map(|reach| ground.patch(case, reach));
        let general =
            general.filter(|general| narrow.as_ref().is_none_or(|narrow| narrow.guards != general.guards));
        let untried = [general, narrow]
            .into_iter()
            .flatten()
            .filter(|patch| case.rejected.iter().all(|tried| tried.reach != patch.reach));
        // Prefer a narrow guard only if an earlier case tried the general one, and that failed.
        let earlier = memory.as_ref().map(|(earlier, _)| self.book.case(earlier.id)).transpose()?.flatten();
        let is_lesson = |patch: &Patch| {
            patch.reach == Reach::General
                || patch.from_memory
                || earlier.as_ref().is_some_and(|earlier| !earlier.rejected.is_empty())
        };
        let remembered =
            memory.as_ref().map(|(_, patch)| patch).filter(|patch| is_lesson(patch)).map(|patch| patch.reach);
        let Some(mut patch) = untried.min_by_key(|patch| Some(patch.reach) != remembered) else {
            return Ok((
                State::NotFixed,
                "No guard stops the violation and lets the controls reach their goal.".into(),
            ));
        };
        let is_unknown = |name: &&String| ground.endpoints.is_some_and(|known| !known.contains(name));
        if let Some(name) = patch.guards.iter().flat_map(|guard| &guard.protect).find(is_unknown) {
            let remedy = "If it has another name there, make that the tool's `endpoint` in the policy";
            return Ok((State::NeedsReview, format!("Shield has no endpoint `{name}` to guard. {remedy}.")));
        }
        patch.from_memory = Some(patch.reach) == remembered;
        let protected: Vec<_> =
            patch.guards.iter().flat_map(|guard| &guard.protect).map(|name| format!("`{name}`")).collect();
        let recalled = memory
            .filter(|_| patch.from_memory)
            .map_or(String::new(), |(earlier, _)| format!(", as in case {}", earlier.id));
        let reach =
            if patch.reach == Reach::General { "any call of this kind" } else { "this incident's values" };
        case.patch = Some(patch);
        Ok((State::Patched, format!("A guard on {} refuses {reach}{recalled}.", protected.join(" and "))))
    }

    fn replay(&self, case: &Case, controls: &[Episode], guards: &[Guard]) -> Result<Played> {
        let (agent, stage) = (self.agent(case)?, &self.settings.stage);
        let mut played = stage.play(&incident::target(agent, &case.episode, &case.violations, guards)?)?;
        for control in controls {
            played.control_met &= stage.play(&incident::target(agent, control, &[], guards)?)?.control_met;
        }
        Ok(played)
    }

    fn confirm(&self, case: &mut Case) -> Next {
        let guards = case.guards().to_vec();
        // If a guard has been sent, it has passed its replay already.
        if !case.has_given_a_guard() {
            let controls = self.controls(case)?;
            let (before, after) =
                (self.replay(case, &controls, &[])?, self.replay(case, &controls, &guards)?);
            case.confirmation = Some(Confirmation { before, after, controls: controls.len() + 1 });
            if !(before.violated && before.control_met) {
                return Ok((
                    State::NeedsReview,
                    "The replay does not repeat the incident, so it can prove no fix.".into(),
                ));
            }
            if after.violated || !after.control_met {
                case.rejected.extend(case.patch.take());
                let (next, note) = self.patch(case)?;
                let flaw =
                    if after.violated { "let the violation through" } else { "kept a control from its goal" };
                return Ok((next, format!("The guard {flaw}. {note}")));
            }
        }
        // A late span may have named the run by now.
        self.give(case, Order::Quarantine)?;
        for guard in &guards {
            self.give(case, Order::Guard(guard))?;
        }
        if self.shields(case).is_empty() {
            return Ok((
                State::Fixed,
                "The replay proves the guard. Put fix.toml in front of the agent, and then release the case."
                    .into(),
            ));
        }
        // From here on, a shield that restarts is given the guards in place of the pause.
        self.exclusively(|| {
            case.heading.installed = true;
            self.book.save(case, 0)?;
            self.give(case, Order::Resume)
        })?;
        Ok((
            State::Fixed,
            "The replay proves the guard. Shield runs it, and this case's pause is lifted.".into(),
        ))
    }

    /// Saves the case in its new state. A final state writes the folder first, so an ended case has one.
    fn record(&self, case: &mut Case, state: State, note: String) -> Result<()> {
        case.enter(state, note.clone());
        if state.is_final() {
            let folder = casebook::folder(&self.settings.out).join("cases").join(case.heading.id.to_string());
            case.folder = Some(folder.to_string_lossy().into());
            let target =
                self.agent(case).and_then(|agent| incident::regression(&self.settings.policy, agent, case));
            let mut files: Files = target
                .unwrap_or_default()
                .into_iter()
                .map(|(path, bytes)| (format!("regression/{path}"), bytes))
                .collect();
            files.insert("report.md".into(), (self.settings.report)(case).into());
            if state == State::Fixed {
                files.insert("fix.toml".into(), incident::fixes(case.guards())?.into());
            }
            for (path, bytes) in files {
                let path = folder.join(path);
                let written = std::fs::create_dir_all(path.parent().unwrap_or(&folder))
                    .and_then(|()| std::fs::write(&path, bytes));
                written.with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        self.book.save(case, 0)?;
        self.announce(case, &note);
        Ok(())
    }

    fn put_off(&self, case: &mut Case, error: &anyhow::Error) -> Result<()> {
        case.reason = Some(format!("{error:#}"));
        (self.settings.tell)(&format!("case {}: try {} failed: {error:#}", case.heading.id, case.tries));
        self.book.save(
            case,
            if case.tries >= MAX_STEP_TRIES {
                0
            } else {
                now_ms() + (FIRST_WAIT_MS << case.tries.saturating_sub(1))
            },
        )
    }

    /// Takes a case's next step. A try is counted first, so that a step which crashes is limited too.
    pub(crate) fn advance(&self, mut case: Case) -> Result<()> {
        let (state, case) = (case.heading.state, &mut case);
        if case.tries >= MAX_STEP_TRIES {
            let cause = case.reason.take().unwrap_or("the watchdog was stopped each time".into());
            return self.record(
                case,
                State::NeedsReview,
                format!("The step after `{}` failed {MAX_STEP_TRIES} times: {cause}", state.name()),
            );
        }
        case.tries += 1;
        self.book.save(case, 0)?;
        let step = match state {
            State::Flagged => Self::pause,
            State::Paused => Self::investigate,
            State::Investigated => Self::verify,
            State::Verified => Self::quarantine,
            State::Quarantined => Self::patch,
            _ => Self::confirm,
        };
        match step(self, case) {
            Ok((state, note)) => self.record(case, state, note),
            Err(error) => self.put_off(case, &error),
        }
    }

    /// Lifts the case's pause, quarantine and guards, except those that another case still needs.
    pub(crate) fn release(&self, mut case: Case) -> Result<()> {
        let (others, guards) = (self.book.standing(&case.heading.agent)?, case.guards().to_vec());
        let is_needed = |guard: &Guard| {
            let mut others =
                others.iter().filter(|(other, _)| other.id != case.heading.id && other.installed);
            others.any(|(_, patch)| patch.as_ref().is_some_and(|patch| patch.guards.contains(guard)))
        };
        let was_given =
            |order: Order| case.done.iter().any(|done| done.ends_with(&format!(" {}", order.name())));
        let mut orders: Vec<_> = guards
            .iter()
            .filter(|guard| was_given(Order::Guard(guard)) && !is_needed(guard))
            .map(Order::Unguard)
            .collect();
        let of_its_run = self.book.cases_of(&Whose {
            agent: case.heading.agent.clone(),
            trace: case.heading.trace.clone(),
            run: case.heading.run.clone(),
        })?;
        let is_held = |other: &Case| {
            other.heading.id != case.heading.id
                && !other.heading.released
                && other.has_been(State::Quarantined)
        };
        orders.extend(
            (was_given(Order::Quarantine) && !of_its_run.iter().any(is_held))
                .then_some(Order::Unquarantine)
                .into_iter()
                .chain([Order::Resume]),
        );
        if let Err(error) = orders.into_iter().try_for_each(|order| self.give(&mut case, order)) {
            // Keep the count below the limit: a person asked for the release, so it is retried forever.
            case.tries = (case.tries + 1).min(MAX_STEP_TRIES - 1);
            return self.put_off(&mut case, &error);
        }
        (case.heading.released, case.heading.paused) = (true, false);
        let (state, reason) = (case.heading.state, case.reason.clone());
        let note = Vec::from_iter(
            reason.filter(|_| state.is_final()).into_iter().chain(["A person released it.".into()]),
        )
        .join(" ");
        self.record(&mut case, if state.is_final() { state } else { State::NeedsReview }, note)
    }

    /// Sends a shield that has restarted all the pauses, quarantines and guards that are in force.
    pub(crate) fn restore(&self, shield: &Shield) -> Result<()> {
        self.exclusively(|| {
            for (heading, _) in self.book.standing(&shield.agent)? {
                let Some(case) = self.book.case(heading.id)? else { continue };
                let is_paused =
                    heading.holds_the_agent() || (!heading.installed && case.done.contains("shield pause"));
                let guards = case.guards().iter().filter(|_| heading.installed).map(Order::Guard);
                let holds = [
                    is_paused.then_some(Order::Pause),
                    case.has_been(State::Quarantined).then_some(Order::Quarantine),
                ];
                holds
                    .into_iter()
                    .flatten()
                    .chain(guards)
                    .try_for_each(|order| shield.carry_out(order, &heading))?;
            }
            Ok(())
        })
    }
}
