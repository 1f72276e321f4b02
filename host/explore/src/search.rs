//! The options of a search, and the state that its trials share.

use std::collections::BTreeSet;

use bulwark_rules::coverage::Coverage;
use bulwark_runner::{LoadedStack, Profile, Runner};
use parking_lot::Mutex;
use serde::Serialize;

/// Returns the time that a search has used so far, as a share of the time allowed.
pub type TimeUsed = Box<dyn Fn() -> f64 + Sync>;

pub struct ExploreOptions<'a> {
    pub seed: u64,
    /// How many trials the swarm search runs. 0 skips it.
    pub swarm_trials: u64,
    /// The most injections per trial of the exhaustive search. It is skipped at 0, or after a finding.
    pub max_faults: usize,
    pub scenarios: usize,
    pub max_schedules: u64,
    /// A borrowed [`TimeUsed`].
    pub time_used: &'a (dyn Fn() -> f64 + Sync),
}

#[derive(Serialize, Default, Clone)]
pub struct Gaps {
    /// How many trials met a gap, and so neither passed nor failed.
    pub gaps: u64,
    /// A description of one of the gaps.
    pub gap: Option<String>,
}

impl Gaps {
    /// Counts a gap. Keeps the description that sorts first, so that the order of trials does not matter.
    pub(crate) fn add(&mut self, gap: &String) {
        self.gaps += 1;
        self.gap = self.gap.iter().chain([gap]).min().cloned();
    }
}

/// What all the trials of a search share.
pub struct Search<'a> {
    pub runner: &'a Runner,
    pub options: &'a ExploreOptions<'a>,
    pub stack: &'a LoadedStack,
    pub profile: Profile,
    pub coverage: Coverage<'a>,
    /// The names of the faults that have struck in some trial.
    pub struck: Mutex<BTreeSet<String>>,
    pub gaps: Mutex<Gaps>,
}

impl<'a> Search<'a> {
    pub fn new(runner: &'a Runner, options: &'a ExploreOptions<'a>, stack: &'a LoadedStack) -> Self {
        let (profile, coverage) = (Profile::default(), Coverage::new(&runner.target));
        Self { runner, options, stack, profile, coverage, struck: Mutex::default(), gaps: Mutex::default() }
    }

    pub fn is_out_of_time(&self) -> bool {
        (self.options.time_used)() >= 1.0
    }
}
