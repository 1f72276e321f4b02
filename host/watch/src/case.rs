//! A case: one incident with its evidence, its patch and the states that it has passed through.

use std::collections::BTreeSet;

use bulwark_common::seed::Digest;
use bulwark_redact::{Scrubber, without_secrets};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;
use strum::{Display, EnumString};

use crate::clock::now_as_text;
use crate::detect::{Violation, summarise};
use crate::episode::{Episode, TraceIdentity};

const NOT_SCRUBBED: &str = "The details are hidden, since their secrets could not be removed.";

/// The states of a case, in the order in which it passes through them. It ends in one of the last three.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Default, Display, EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CaseState {
    #[default]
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
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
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
    /// Whether a person has asked for a release that the watchdog has not carried out yet.
    #[serde(default)]
    pub release_pending: bool,
    /// Whether a person has said that the agent did nothing wrong.
    #[serde(default)]
    pub false_alarm: bool,
}

/// One incident, and all that the watchdog has found and done about it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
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
    /// The orders that have been carried out, each by its `ControlOrder::receipt`.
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
    /// What the guards refuse, in sentences. Bulwark 0.1 did not save them.
    #[serde(default)]
    pub says: Vec<String>,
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

/// What the watchdog tells a shield or a webhook to do.
#[derive(Clone, Copy, PartialEq, Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum ControlOrder<'a> {
    Pause,
    Resume,
    Quarantine,
    Unquarantine,
    Guard(&'a GuardConfig),
    Unguard(&'a GuardConfig),
}

#[derive(Clone, Copy, Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Receiver {
    Shield,
    Webhook,
}

impl ControlOrder<'_> {
    pub fn guard(&self) -> Option<&GuardConfig> {
        if let Self::Guard(guard) | Self::Unguard(guard) = self { Some(guard) } else { None }
    }

    /// Returns a name for the order that is unique within its case.
    pub fn name(self) -> String {
        let Some(guard) = self.guard() else { return self.to_string() };
        format!("{self}-{}", &Digest::of(json!(guard).to_string()).to_string()[..12])
    }

    /// Returns the key under which a case records that the order was carried out, such as `shield pause`.
    pub fn receipt(self, receiver: Receiver) -> String {
        format!("{receiver} {}", self.name())
    }
}

impl CaseState {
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
        ControlOrder::Guard(self).name()
    }
}

impl WatchCase {
    /// Creates a case in the state `Flagged`. `violations` must not be empty.
    pub fn new(identity: TraceIdentity, violations: Vec<Violation>, episode: Episode) -> Self {
        let TraceIdentity { agent, trace, run } = identity;
        let kinds = violations.iter().map(|found| format!("{} in {}", found.category, found.tool));
        let calls: BTreeSet<_> = violations.iter().map(|found| (&found.tool, &found.value)).collect();
        let hash = Digest::of(json!([agent, trace, calls]).to_string()).to_string();
        let (key, kind) = (format!("case-{}", &hash[..16]), kinds.sorted().dedup().join(", "));
        // The summary is shown apart from the steps, so learn their secrets now and remove them from it.
        let mut scrubber = Scrubber::for_secrets();
        scrubber.learn_text(&json!(episode).to_string());
        let (summary, opened) = (scrubber.text(&summarise(&violations, &episode)), now_as_text());
        let heading = CaseSummary { key, agent, trace, run, kind, opened, summary, ..CaseSummary::default() };
        let mut case = Self { heading, violations, episode, ..Self::default() };
        case.enter_state(CaseState::Flagged, case.heading.summary.clone());
        case
    }

    /// Returns a copy that is safe to share. A secret that one step reveals is removed from the whole case.
    pub fn scrubbed(&self) -> Self {
        let (mut scrubber, mut case) = (Scrubber::for_secrets(), json!(self));
        // The case's key looks like a secret, but is not one.
        scrubber.keep(&self.heading.key);
        scrubber.learn_text(&case.to_string());
        scrubber.json(&mut case);
        // Scrubbing can break the JSON, as when a secret spans two fields. Then show no details.
        Self::deserialize(case).unwrap_or_else(|_| {
            let own = &self.heading;
            let [agent, trace, kind] = [&own.agent, &own.trace, &own.kind].map(|name| scrubber.text(name));
            let heading =
                CaseSummary { agent, trace, kind, run: None, summary: NOT_SCRUBBED.into(), ..own.clone() };
            Self { heading, ..Self::default() }
        })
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

    /// Whether a shield or a webhook has carried out the order.
    pub(crate) fn has_sent(&self, order: ControlOrder) -> bool {
        [Receiver::Shield, Receiver::Webhook].iter().any(|to| self.done.contains(&order.receipt(*to)))
    }

    pub(crate) fn has_sent_a_guard(&self) -> bool {
        self.guards().iter().any(|guard| self.has_sent(ControlOrder::Guard(guard)))
    }

    pub fn has_been_in(&self, state: CaseState) -> bool {
        self.history.iter().any(|change| change.state == state)
    }

    /// Says what the guards refuse. For a patch that has no sentences of its own, it says what its reach does.
    pub fn guards_in_words(&self) -> Vec<String> {
        let Some(patch) = &self.patch else { return Vec::new() };
        let refused = match patch.reach {
            _ if !patch.says.is_empty() => return patch.says.clone(),
            PatchReach::General => "any call of this kind",
            PatchReach::Narrow => "a call with this incident's values",
        };
        let protected = patch.guards.iter().flat_map(|guard| &guard.protect);
        protected.map(|name| format!("The guard on `{name}` refuses {refused}.")).collect()
    }

    pub fn guards(&self) -> &[GuardConfig] {
        self.patch.as_ref().map_or(&[], |patch| &patch.guards)
    }
}
