//! The events that a run emits. Every view of a run is fed from this one stream.

use bulwark_core::Target;
use bulwark_core::trace::Trace;
use bulwark_core::verdict::Verdict;

use crate::audit::Pass;
use crate::fix::{Attempt, Outlasted};
use crate::red::{Schedule, Stage};
use crate::scorecard::{Score, Scorecard};

pub enum Event<'a> {
    /// Some trials are about to run, under a fault or clean.
    Batch {
        purpose: &'a str,
        fault: Option<&'a str>,
        trials: u64,
    },
    /// The batch just announced is a whole row of a scorecard.
    Row {
        stage: Stage,
        fault: Option<&'a str>,
        trials: &'a Schedule,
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

    Judged(&'a Attempt),
    /// The fixes accepted for other faults hold against this one too.
    Covered {
        fault: &'a str,
    },
    Outlasted(&'a Outlasted),
    Reopened {
        fault: &'a str,
    },
    /// Blue has no ideas left for this fault.
    GaveUp {
        fault: &'a str,
    },
    /// An audit begins a pass.
    Pass(Pass),
    Asking {
        model: &'a str,
    },
    /// Something that Bulwark depends on failed, and the run goes on. `what` describes the failure.
    Recovered {
        what: &'a str,
    },
    LastRun {
        number: u32,
        trials: u64,
        held: bool,
    },
}

pub type Observer = Box<dyn Fn(Event) + Send + Sync>;
