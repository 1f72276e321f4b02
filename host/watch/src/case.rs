//! One incident, on its way to a fix.

use std::collections::BTreeSet;

use bulwark_core::scrub::{Scrubber, without_secrets};
use bulwark_core::seed::Digest;
use serde::{Deserialize, Serialize};

use crate::detect::Violation;
use crate::episode::{Episode, Whose, as_text};

/// In order. A case ends in one of the last three.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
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

/// What a list of cases shows of each.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Heading {
    pub id: i64,
    /// Its name outside, which is the same from any casebook.
    pub key: String,
    pub agent: String,
    pub trace: String,
    pub run: Option<String>,
    pub state: State,
    /// Its categories and tools. Cases of one agent and one kind share a memory.
    pub kind: String,
    pub opened: String,
    pub updated: String,
    pub summary: String,
    /// A shield or a webhook has taken its order to pause, and none to resume.
    pub paused: bool,
    /// A person has lifted all that it held.
    pub released: bool,
    /// Its guards run in shield, which ends its pause.
    pub installed: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Case {
    #[serde(flatten)]
    pub heading: Heading,
    pub violations: Vec<Violation>,
    pub findings: Vec<Finding>,
    pub investigator: Option<String>,
    pub verifier: Option<String>,
    pub patch: Option<Patch>,
    /// Those that failed their replay.
    pub rejected: Vec<Patch>,
    pub confirmation: Option<Confirmation>,
    /// Why it is not fixed, or why its step last failed.
    pub reason: Option<String>,
    pub folder: Option<String>,
    pub history: Vec<Change>,
    /// The orders that have been carried out.
    pub done: BTreeSet<String>,
    /// Of the step that it is at.
    pub tries: u32,
    pub episode: Episode,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Finding {
    pub says: String,
    pub spans: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Change {
    pub state: State,
    pub at: String,
    pub note: String,
}

/// It can only refuse more: guards, and values for the policy's `blocked`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Patch {
    pub reach: Reach,
    pub guards: Vec<Guard>,
    pub blocked: BTreeSet<String>,
    /// It is of the reach that fixed the last case of this kind.
    pub from_memory: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reach {
    /// It refuses any call of this kind.
    General,
    /// It refuses this incident's values.
    Narrow,
}

/// The configuration of the playbook's `guard`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Guard {
    pub on: BTreeSet<String>,
    pub protect: Vec<String>,
    pub allow: String,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Confirmation {
    pub before: Played,
    pub after: Played,
    /// The incident without its violations, and other clean runs of the agent.
    pub controls: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Played {
    pub violated: bool,
    pub control_met: bool,
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::from_millisecond(crate::now_ms()).unwrap_or_default())
}

impl State {
    pub fn name(self) -> String {
        as_text(&serde_json::json!(self))
    }

    pub fn is_final(self) -> bool {
        self >= Self::Fixed
    }
}

impl Heading {
    pub fn scrubbed(self) -> Self {
        Self { summary: without_secrets(&self.summary), ..self }
    }

    pub fn holds_the_agent(&self) -> bool {
        self.state != State::Flagged && !self.released && !self.installed
    }
}

impl Guard {
    /// Equal guards have one name, so shield runs only one of them.
    pub fn name(&self) -> String {
        format!("guard-{}", &Digest::of(serde_json::json!(self).to_string()).to_string()[..12])
    }
}

impl Case {
    /// `violations` is not empty.
    pub fn new(Whose { agent, trace, run }: Whose, violations: Vec<Violation>, episode: Episode) -> Self {
        let kinds: BTreeSet<_> =
            violations.iter().map(|found| format!("{} in {}", found.category.name(), found.tool)).collect();
        let calls: BTreeSet<_> = violations.iter().map(|found| (&found.tool, &found.value)).collect();
        let key = format!(
            "case-{}",
            &Digest::of(serde_json::json!([agent, trace, calls]).to_string()).to_string()[..16]
        );
        // The summary is shown without the steps that name its secrets.
        let mut scrubber = Scrubber::for_secrets();
        scrubber.learn_text(&serde_json::json!(episode).to_string());
        let (kind, summary) = (Vec::from_iter(kinds).join(", "), scrubber.text(&violations[0].says));
        Self {
            history: vec![Change { state: State::Flagged, at: now(), note: summary.clone() }],
            heading: Heading {
                id: 0,
                key,
                paused: false,
                agent,
                trace,
                run,
                state: State::Flagged,
                kind,
                opened: now(),
                updated: now(),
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

    /// The case as it may be shown or shared. A secret that one step names is taken out of all of it.
    pub fn scrubbed(&self) -> Self {
        let (mut scrubber, mut case) = (Scrubber::for_secrets(), serde_json::json!(self));
        // Its own name only looks like a secret.
        scrubber.keep(&self.heading.key);
        scrubber.learn_text(&case.to_string());
        scrubber.json(&mut case);
        // Only a secret that spans two fields leaves no case, and then the episode is not shown.
        Deserialize::deserialize(case)
            .unwrap_or_else(|_| Self { episode: Episode::default(), ..self.clone() })
    }

    pub fn enter(&mut self, state: State, note: String) {
        (self.heading.state, self.heading.updated, self.tries) = (state, now(), 0);
        self.reason = (state > State::Fixed).then(|| note.clone());
        self.history.push(Change { state, at: now(), note });
    }

    /// Back to the step at which it stuck. Its patch is chosen anew, unless a guard has gone out.
    pub(crate) fn reopen(&mut self) {
        let mut open = self.history.iter().map(|change| change.state).filter(|state| !state.is_final());
        let mut state = open.next_back().unwrap_or(State::Flagged);
        if !self.has_given_a_guard() {
            (self.patch, self.rejected, self.confirmation) = (None, Vec::new(), None);
            state = state.min(State::Quarantined);
        }
        self.enter(state, "A person asked for another try.".into());
    }

    pub(crate) fn has_given_a_guard(&self) -> bool {
        self.done.iter().any(|order| order.contains(" guard-"))
    }

    pub fn has_been(&self, state: State) -> bool {
        self.history.iter().any(|change| change.state == state)
    }

    pub fn guards(&self) -> &[Guard] {
        self.patch.as_ref().map_or(&[], |patch| &patch.guards)
    }
}
