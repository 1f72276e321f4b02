//! Where a watchdog's case stands, in plain words. The terminal, the case's report and the dashboard all use them.

use std::path::Path;

use bulwark_store::DEFAULT_OUT;
use bulwark_watch::case::{CaseState, CaseSummary, WatchCase};
use serde::Serialize;

use crate::command::quote;

#[derive(Debug, PartialEq, Serialize)]
pub struct CaseStanding {
    /// The case's state in a few words. Unlike `state`, it says "Fixed" only while the guard is in force.
    pub label: &'static str,
    /// What is true of the agent because of this case.
    pub agent: &'static str,
}

/// The one thing for a person to do about a case.
#[derive(Serialize)]
pub struct CaseNextStep {
    pub says: String,
    pub command: String,
}

impl CaseStanding {
    pub fn of(case: &CaseSummary) -> Self {
        let label = match case.state {
            _ if case.release_pending => "Waiting for release",
            _ if case.false_alarm => "False alarm",
            _ if case.released => "Released",
            CaseState::Fixed if case.installed => "Fixed",
            CaseState::Fixed => "Guard not installed",
            CaseState::NotFixed => "Not fixed",
            CaseState::NeedsReview => "Needs review",
            CaseState::Flagged => "Flagged",
            CaseState::Paused if case.paused => "Paused",
            _ => "In progress",
        };
        let agent = match (case.paused, case.installed) {
            _ if case.released => "A person released the case, so it no longer pauses or guards the agent.",
            (true, _) => "The agent is paused.",
            (false, true) => "The agent is running, behind a shield that has this case's guard.",
            (false, false) => "The agent is not paused, and nothing guards it against this.",
        };
        Self { label, agent }
    }
}

impl CaseNextStep {
    /// `out` is the folder that the case is kept in. Returns `None` if nothing is left to do.
    pub fn of(case: &WatchCase, out: &Path) -> Option<Self> {
        let CaseSummary { id, state, .. } = case.heading;
        let out = if out == Path::new(DEFAULT_OUT) {
            String::new()
        } else {
            format!(" --out {}", quote(&out.to_string_lossy()))
        };
        let watch = |words: &str| format!("bulwark watch{words}{out}");
        let release = watch(&format!(" release {id}"));
        let add_guard =
            || Some(format!("cat {} >> bulwark.toml", quote(&format!("{}/fix.toml", case.folder.as_ref()?))));
        let (says, command) = match state {
            _ if case.heading.release_pending => {
                ("The watchdog carries out the release. If it is not running, start it with its usual flags:".into(), watch(""))
            }
            _ if case.heading.false_alarm => (
                "Draft a policy that takes this trace as clean, and compare it with yours:".into(),
                watch(" learn --policy learned-policy.yaml"),
            ),
            _ if case.heading.released => return None,
            CaseState::Fixed if case.heading.installed => {
                ("To make the guard a part of the target, add it to the manifest that shield runs:".into(), add_guard()?)
            }
            CaseState::Fixed => (
                format!(
                    "Add the proven guard to the agent's manifest with this command. Then run the agent behind `bulwark shield`, and end the case with `{release}`."
                ),
                add_guard()?,
            ),
            CaseState::NotFixed | CaseState::NeedsReview => (
                format!(
                    "If the agent did nothing wrong, run `{release} --false-alarm`. Otherwise deal with the reason above, and try again:"
                ),
                watch(&format!(" retry {id}")),
            ),
            _ => (
                "The watchdog takes the case further while it runs without `--until`. If it has stopped, start it with its usual flags:".into(),
                watch(""),
            ),
        };
        Some(Self { says, command })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_case_is_fixed_only_while_its_guard_is_in_force() {
        let proven = CaseSummary { state: CaseState::Fixed, ..CaseSummary::default() };
        let installed = CaseSummary { installed: true, ..proven.clone() };
        let released = CaseSummary { released: true, ..installed.clone() };
        let false_alarm =
            CaseSummary { false_alarm: true, state: CaseState::NeedsReview, ..released.clone() };
        let labels = [proven, installed, released, false_alarm].map(|case| CaseStanding::of(&case).label);
        assert_eq!(labels, ["Guard not installed", "Fixed", "Released", "False alarm"]);
    }
}
