//! The events that a run sends to the dashboard and keeps in its journal.

use bulwark_fix::{Attempt, FixEvent};
use bulwark_redact::hide_secrets;
use bulwark_runner::{AttackStage, Scorecard, SeedSchedule};
use bulwark_store::RunStatus;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::notices::NoticeLevel;

/// One event. Write it with `json!`, which sorts its keys, and read it from a `&Value`.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum JournalEvent<'a> {
    Batch {
        purpose: &'a str,
        fault: Option<&'a str>,
        trials: u64,
    },
    Row {
        row: usize,
        stage: AttackStage,
        fault: Option<&'a str>,
        trials: SeedSchedule,
        shown: u64,
    },
    Cells {
        row: usize,
        from: usize,
        cells: &'a str,
    },
    Asking {
        model: &'a str,
    },
    Recovered {
        what: &'a str,
    },
    /// A warning, a note or a hint that the terminal shows.
    Notice {
        level: NoticeLevel,
        text: &'a str,
    },
    Covered {
        fault: &'a str,
    },
    Outlasted {
        fault: &'a str,
        failed: u64,
        trials: u64,
    },
    Reopened {
        fault: &'a str,
    },
    GaveUp {
        fault: &'a str,
    },
    LastRun {
        number: u32,
        trials: u64,
        held: bool,
    },
    Ended {
        status: RunStatus,
        cause: Option<&'a str>,
    },
    #[serde(skip_deserializing)]
    Attacked {
        scorecard: &'a Scorecard,
    },
    #[serde(skip_deserializing)]
    Judged {
        fault: &'a str,
        attempt: &'a Attempt,
    },
}

impl<'a> JournalEvent<'a> {
    pub(super) fn of_fix(event: &FixEvent<'a>) -> Self {
        match *event {
            FixEvent::Judged(attempt) => Self::Judged { fault: &attempt.fault, attempt },
            FixEvent::Covered { fault } => Self::Covered { fault },
            FixEvent::Outlasted(left) => {
                Self::Outlasted { fault: &left.fault, failed: left.failed, trials: left.trials }
            }
            FixEvent::Reopened { fault } => Self::Reopened { fault },
            FixEvent::GaveUp { fault } => Self::GaveUp { fault },
            FixEvent::LastRun { number, trials, held } => Self::LastRun { number, trials, held },
        }
    }

    /// Returns the event as JSON, with its secrets hidden.
    pub fn scrubbed(&self) -> Value {
        let mut event = json!(self);
        hide_secrets(&mut event);
        event
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_of_release_0_1_are_read_and_written_back_to_the_byte() {
        for line in [
            r#"{"fault":"a \"b\"","row":1,"shown":4,"stage":"before","trials":{"count":4,"first_sample":null,"seed":42},"type":"row"}"#,
            r#"{"cells":"qqqq","from":0,"row":0,"type":"cells"}"#,
            r#"{"held":true,"number":1,"trials":17,"type":"last-run"}"#,
            r#"{"fault":"slow","type":"gave-up"}"#,
            r#"{"cause":null,"status":"cancelled","type":"ended"}"#,
        ] {
            let event: Value = serde_json::from_str(line).unwrap();
            assert_eq!(json!(JournalEvent::deserialize(&event).unwrap()).to_string(), line);
        }
    }
}
