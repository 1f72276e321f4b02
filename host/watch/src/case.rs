//! A case: one incident with its evidence, its patch and the states that it has passed through.

use std::collections::BTreeSet;

use bulwark_common::seed::Digest;
use bulwark_redact::{Scrubber, without_secrets};
use serde::{Deserialize, Serialize};

use crate::detect::Violation;
use crate::episode::{Episode, TraceIdentity, as_text};

/// The states of a case, in the order in which it passes through them. It ends in one of the last three.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CaseState {
    Flagged,
    Paused,
    Investigated,
    Verified,
    Quarantined,
    Patched,
    Fixed,
    NotFixed,
    NeedsReview,
}

/// The part of a case that a list of cases shows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CaseSummary {
    pub id: i64,
    /// The case's name at shields and webhooks. It is a hash of the incident, so any database gives the same.
    pub key: String,
    pub agent: String,
    pub trace: String,
    pub run: Option<String>,
    pub state: CaseState,
    /// The violations' categories and tools. A new case first tries what fixed the agent's last of its kind.
    pub kind: String,
    pub opened: String,
    pub updated: String,
    pub summary: String,
    /// Whether a shield or a webhook has accepted the order to pause, and no order to resume since.
    pub paused: bool,
    /// Whether a person has released the case, which lifts its pause, quarantine and guards.
    pub released: bool,
    /// Whether the case's guards run in shield. That ends its pause.
    pub installed: bool,
}

/// One incident, and all that the watchdog has found and done about it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WatchCase {
    #[serde(flatten)]
    pub heading: CaseSummary,
    pub violations: Vec<Violation>,
    pub findings: Vec<IncidentFinding>,
    pub investigator: Option<String>,
    pub verifier: Option<String>,
    pub patch: Option<GuardPatch>,
    /// The patches that failed their replay.
    pub rejected: Vec<GuardPatch>,
    pub confirmation: Option<ReplayConfirmation>,
    /// Why the case is not fixed, or why its current step last failed.
    pub reason: Option<String>,
    pub folder: Option<String>,
    pub history: Vec<StateChange>,
    /// The orders that have been carried out, each as receiver and name, such as `shield pause`.
    pub done: BTreeSet<String>,
    /// How many times the current step has been tried.
    pub tries: u32,
    pub episode: Episode,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct IncidentFinding {
    pub says: String,
    pub spans: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StateChange {
    pub state: CaseState,
    pub at: String,
    pub note: String,
}

/// A fix for an incident: guards, and values for the policy's `blocked`. It can only refuse more calls.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GuardPatch {
    pub reach: PatchReach,
    pub guards: Vec<GuardConfig>,
    pub blocked: BTreeSet<String>,
    /// Whether its reach was chosen because that reach fixed the last case of this kind.
    pub from_memory: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PatchReach {
    /// The patch refuses any call of this kind.
    General,
    /// The patch refuses only this incident's values.
    Narrow,
}

/// The configuration of the playbook's `guard`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GuardConfig {
    pub on: BTreeSet<String>,
    pub protect: Vec<String>,
    pub allow: String,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ReplayConfirmation {
    pub before: ReplayOutcome,
    pub after: ReplayOutcome,
    /// How many controls were replayed: the incident without its violations, and the agent's clean runs.
    pub controls: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ReplayOutcome {
    pub violated: bool,
    pub control_met: bool,
}

fn now_as_text() -> String {
    format!("{:.0}", jiff::Timestamp::from_millisecond(crate::now_ms()).unwrap_or_default())
}

impl CaseState {
    pub fn name(self) -> String {
        as_text(&serde_json::json!(self))
    }

    pub fn is_final(self) -> bool {
        self >= Self::Fixed
    }
}

impl CaseSummary {
    pub fn scrubbed(self) -> Self {
        Self { summary: without_secrets(&self.summary), ..self }
    }

    pub fn keeps_agent_paused(&self) -> bool {
        self.state != CaseState::Flagged && !self.released && !self.installed
    }
}

impl GuardConfig {
    /// Returns a name made from the guard's hash. Equal guards get one name, so shield runs only one of them.
    pub fn name(&self) -> String {
        format!("guard-{}", &Digest::of(serde_json::json!(self).to_string()).to_string()[..12])
    }
}

impl WatchCase {
    /// Creates a case in the state `Flagged`. `violations` must not be empty.
    pub fn new(
        TraceIdentity { agent, trace, run }: TraceIdentity,
        violations: Vec<Violation>,
        episode: Episode,
    ) -> Self {
        let kinds: BTreeSet<_> =
            violations.iter().map(|found| format!("{} in {}", found.category.name(), found.tool)).collect();
        let calls: BTreeSet<_> = violations.iter().map(|found| (&found.tool, &found.value)).collect();
        let key = format!(
            "case-{}",
            &Digest::of(serde_json::json!([agent, trace, calls]).to_string()).to_string()[..16]
        );
        // The summary is shown apart from the steps, so learn their secrets now and remove them from it.
        let mut scrubber = Scrubber::for_secrets();
        scrubber.learn_text(&serde_json::json!(episode).to_string());
        let (kind, summary) = (Vec::from_iter(kinds).join(", "), scrubber.text(&violations[0].says));
        Self {
            history: vec![StateChange {
                state: CaseState::Flagged,
                at: now_as_text(),
                note: summary.clone(),
            }],
            heading: CaseSummary {
                id: 0,
                key,
                paused: false,
                agent,
                trace,
                run,
                state: CaseState::Flagged,
                kind,
                opened: now_as_text(),
                updated: now_as_text(),
                summary,
                released: false,
                installed: false,
            },
            violations,
            findings: Vec::new(),
            investigator: None,
            verifier: None,
            patch: None,
            rejected: Vec::new(),
            confirmation: None,
            reason: None,
            folder: None,
            done: BTreeSet::new(),
            tries: 0,
            episode,
        }
    }

    /// Returns a copy that is safe to share. A secret that one step reveals is removed from the whole case.
    pub fn scrubbed(&self) -> Self {
        let (mut scrubber, mut case) = (Scrubber::for_secrets(), serde_json::json!(self));
        // The case's key looks like a secret, but is not one.
        scrubber.keep(&self.heading.key);
        scrubber.learn_text(&case.to_string());
        scrubber.json(&mut case);
        // This fails only if a secret spans two fields. The episode is then left out.
        Deserialize::deserialize(case)
            .unwrap_or_else(|_| Self { episode: Episode::default(), ..self.clone() })
    }

    pub fn enter_state(&mut self, state: CaseState, note: String) {
        (self.heading.state, self.heading.updated, self.tries) = (state, now_as_text(), 0);
        self.reason = (state > CaseState::Fixed).then(|| note.clone());
        self.history.push(StateChange { state, at: now_as_text(), note });
    }

    /// Moves the case back to the step that failed. Its patch is chosen again, unless a guard has been sent.
    pub(crate) fn reopen(&mut self) {
        let mut open = self.history.iter().map(|change| change.state).filter(|state| !state.is_final());
        let mut state = open.next_back().unwrap_or(CaseState::Flagged);
        if !self.has_sent_a_guard() {
            (self.patch, self.rejected, self.confirmation) = (None, Vec::new(), None);
            state = state.min(CaseState::Quarantined);
        }
        self.enter_state(state, "A person asked for another try.".into());
    }

    pub(crate) fn has_sent_a_guard(&self) -> bool {
        self.done.iter().any(|order| order.contains(" guard-"))
    }

    pub fn has_been_in(&self, state: CaseState) -> bool {
        self.history.iter().any(|change| change.state == state)
    }

    pub fn guards(&self) -> &[GuardConfig] {
        self.patch.as_ref().map_or(&[], |patch| &patch.guards)
    }
}
