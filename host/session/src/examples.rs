//! Makes sure that a run keeps the trials that its report links to, so that they open with no server.

use anyhow::Result;
use bulwark_report::journal::Journal;
use bulwark_report::terminal;
use bulwark_report::timeline::FinishedTrial;
use bulwark_runner::{CallLocator, LocatedWeakLink, Profile, Runner, TrialSummary};

/// As many as the page lists of a run's findings.
const MAX_EXAMPLES: usize = 200;

/// A trial of the unchanged target that a report links to.
#[derive(Clone, Copy)]
pub(crate) struct Example<'a> {
    pub fault: Option<&'a str>,
    pub seed: u64,
    /// The parts of the fault to use, whatever the seed picks.
    pub parts: &'a [String],
}

impl<'a> Example<'a> {
    pub fn new(fault: Option<&'a String>, seed: u64) -> Self {
        Self { fault: fault.map(String::as_str), seed, parts: &[] }
    }

    fn keep(&self, runner: &Runner, profile: &Profile, journal: &Journal) -> Result<()> {
        let (Self { fault, seed, parts }, target) = (*self, &runner.target);
        let loaded = fault.map(|name| runner.load_fault(name, parts)).transpose()?;
        let (trace, verdict) = runner.run_trial(runner.unchanged(loaded.as_ref()), seed)?;
        let (failure, locator) =
            (TrialSummary::of(target, profile, seed, &trace, &verdict).failure, CallLocator::new(target));
        let weak_links = failure.iter().flat_map(|failure| {
            failure.weak_links.iter().map(|link| {
                LocatedWeakLink::new(link.clone(), 1, locator.find(link.endpoint.as_deref()), &failure.waits)
            })
        });
        let trial = FinishedTrial { fault, seed, fixes: Vec::new(), trace, verdict };
        journal.keep_trial(target, trial, &Vec::from_iter(weak_links));
        Ok(())
    }
}

/// Runs each example that the journal lacks once more, and keeps it. The run's verdict stands if that fails.
pub(crate) fn keep<'a>(runner: &Runner, journal: &Journal, examples: impl IntoIterator<Item = Example<'a>>) {
    let mut profile = None;
    for example in examples
        .into_iter()
        .take(MAX_EXAMPLES)
        .filter(|example| !journal.has_trial(example.fault, example.seed))
    {
        // Weak links are told from the differences to a clean trial.
        let learn =
            || runner.clean_trace(example.seed).map(|clean| Profile::from_trace(&runner.target, &clean));
        let profile = profile.get_or_insert_with(|| learn().unwrap_or_default());
        if let Err(error) = example.keep(runner, profile, journal) {
            terminal::warn(&format!("report.html lacks the trial of seed {}: {error:#}", example.seed));
        }
    }
}
