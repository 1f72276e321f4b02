//! The events of the fix loop, which come between those of its runner.

use crate::result::{Attempt, SurvivingFault};

pub enum FixEvent<'a> {
    Judged(&'a Attempt),
    /// The fixes accepted for other faults hold against this one too.
    Covered {
        fault: &'a str,
    },
    Outlasted(&'a SurvivingFault),
    Reopened {
        fault: &'a str,
    },
    /// Blue has no ideas left for this fault.
    GaveUp {
        fault: &'a str,
    },
    LastRun {
        number: u32,
        trials: u64,
        held: bool,
    },
}
