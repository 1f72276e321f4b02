//! The events of a runner, which feed every view of a run. A feature has its own events beside these.

use bulwark_core::Target;
use bulwark_core::trace::Trace;
use bulwark_rules::verdict::Verdict;

use crate::schedule::{AttackStage, SeedSchedule};
use crate::scorecard::{Score, Scorecard};

pub enum RunEvent<'a> {
    /// Some trials are about to run, under a fault or clean.
    Batch {
        purpose: &'a str,
        fault: Option<&'a str>,
        trials: u64,
    },
    /// The batch just announced is a whole row of a scorecard.
    Row {
        stage: AttackStage,
        fault: Option<&'a str>,
        trials: &'a SeedSchedule,
        /// The `number` of its first trial.
        first: u64,
    },
    /// A trial has finished. This is sent from any thread, in no fixed order.
    Trial {
        /// Trials that are begun later, or are later in one list of seeds, have higher numbers.
        number: u64,
        seed: u64,
        target: &'a Target,
        trace: &'a Trace,
        verdict: &'a Verdict,
    },
    /// The score of Red's clean trials, sent before any fault is tried.
    Baseline(&'a Score),
    /// The result of Red's attack on the unchanged target.
    Attacked(&'a Scorecard),
    AskingModel {
        model: &'a str,
    },
    /// Something that Bulwark depends on failed, and the run goes on. `what` describes the failure.
    Recovered {
        what: &'a str,
    },
}

pub type Observer = Box<dyn Fn(RunEvent) + Send + Sync>;
