//! What a whole run showed. Every command takes its exit code and its headline from here.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ConclusionStatus {
    Held,
    Failed,
    /// Nothing failed, but the run did not test all that it set out to. This is never a pass.
    Inconclusive,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Conclusion {
    pub status: ConclusionStatus,
    /// Sentences that say what failed, and then what was not tested. A run that held has none.
    pub reasons: Vec<String>,
}

impl Conclusion {
    /// Concludes from failures and doubts. Any failure fails the run; otherwise any doubt withholds a pass.
    pub fn of(failures: Vec<String>, doubts: Vec<String>) -> Self {
        let status = match (failures.is_empty(), doubts.is_empty()) {
            (false, _) => ConclusionStatus::Failed,
            (true, false) => ConclusionStatus::Inconclusive,
            (true, true) => ConclusionStatus::Held,
        };
        Self { status, reasons: [failures, doubts].concat() }
    }

    /// Combines the conclusions of the parts of one run.
    pub fn combine(parts: impl IntoIterator<Item = Self>) -> Self {
        let (failed, others): (Vec<_>, Vec<_>) = parts.into_iter().partition(Self::failed);
        let reasons = |parts: Vec<Self>| parts.into_iter().flat_map(|part| part.reasons).collect();
        Self::of(reasons(failed), reasons(others))
    }

    /// Returns the status in the words that a run's record and the list of runs use.
    pub fn label(&self) -> &'static str {
        match self.status {
            ConclusionStatus::Held => "held",
            ConclusionStatus::Failed => "did not hold",
            ConclusionStatus::Inconclusive => "inconclusive",
        }
    }

    pub fn held(&self) -> bool {
        self.status == ConclusionStatus::Held
    }

    pub fn failed(&self) -> bool {
        self.status == ConclusionStatus::Failed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubt_withholds_a_pass_and_does_not_hide_a_failure() {
        let (held, doubted, failed) = (
            Conclusion::of(vec![], vec![]),
            Conclusion::of(vec![], vec!["doubt".into()]),
            Conclusion::of(vec!["failure".into()], vec![]),
        );
        assert!(held.held());
        assert_eq!(Conclusion::combine([held, doubted.clone()]).status, ConclusionStatus::Inconclusive);
        let both = Conclusion::combine([doubted, failed]);
        assert_eq!(
            (both.status, both.reasons),
            (ConclusionStatus::Failed, vec!["failure".into(), "doubt".into()])
        );
    }
}
