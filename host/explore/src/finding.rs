//! Shrinks failures, and merges those that have one cause.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bulwark_common::seed::Digest;
use bulwark_core::choice::Site;
use bulwark_core::fault::{DefinedIn, Fault, FaultPart, Selected};
use bulwark_core::trace::Outcome;
use bulwark_runner::diagnosis::WeakLinkKind;
use bulwark_runner::locate::CallLocator;
use bulwark_runner::scorecard::LocatedWeakLink;
use serde::Serialize;

use crate::exhaustive::ExhaustiveSearch;
use crate::pool::{FailedTrial, FaultPool, Injection};
use crate::shrink::shrink;

/// The most schedules to run to show that a finding cannot do with fewer injections.
const MINIMISE_SCHEDULES: u64 = 2_000;
const NATIVE_MINIMISE_SCHEDULES: u64 = 20;

#[derive(Serialize)]
pub struct ExploreFinding {
    /// The name of the fault that reproduces the finding.
    pub name: String,
    pub seed: u64,
    pub rules: Vec<String>,
    pub outcome: Outcome,
    pub cause: Option<String>,
    /// The injections in the order in which they strike. Empty if the trial fails with no fault at all.
    pub injections: Vec<NamedInjection>,
    /// What the injections did, in words.
    pub acts: Vec<String>,
    /// Whether fewer injections of these faults were tried at every site, and none broke the first rule.
    pub minimal: bool,
    pub weak_links: Vec<LocatedWeakLink>,
    /// How many failures were merged into this finding.
    pub failures: u64,
    /// Other faults that cause the same failure in place of one of these.
    pub also_by: BTreeSet<String>,
    /// The file that holds its fault, and the commands that use it. Set once the run has a folder.
    pub pack: Option<String>,
    pub replay: String,
    pub fix: String,
    /// Its faults, each pinned to where it strikes.
    #[serde(skip)]
    pub parts: Vec<FaultPart>,
}

impl ExploreFinding {
    /// Returns the fault that reproduces the finding, or `None` if it needs no fault.
    pub fn fault(&self) -> Option<Fault> {
        let faults: Vec<_> = self.injections.iter().map(|placed| placed.fault.as_str()).collect();
        (!self.parts.is_empty()).then(|| Fault {
            name: self.name.clone(),
            about: Some(format!("Found by a search: {}.", faults.join(", then "))),
            defined_in: DefinedIn::Manifest,
            selected: Selected::ByName,
            implicit: false,
            parts: self.parts.clone(),
            pick: None,
        })
    }
}

#[derive(Serialize)]
pub struct NamedInjection {
    pub fault: String,
    #[serde(flatten)]
    pub site: Option<Site>,
}

/// The key by which failures are merged: the same rules, weak links and struck endpoints.
/// If there is no weak link, the faults must be the same too.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FailureCause {
    injections: usize,
    rules: BTreeSet<String>,
    weak_links: BTreeSet<(Option<String>, WeakLinkKind)>,
    strikes: Vec<(Option<String>, Option<usize>)>,
}

struct MergedFailure {
    failure: FailedTrial,
    failures: u64,
    parts: BTreeSet<usize>,
    is_minimal: bool,
}

pub struct FindingSet<'a> {
    pool: &'a FaultPool<'a>,
    by_cause: BTreeMap<FailureCause, MergedFailure>,
}

impl FailureCause {
    fn of(failure: &FailedTrial) -> Self {
        let strike = |Injection { part_index: part, site }: &Injection| {
            (
                site.as_ref().and_then(|site| site.endpoint.clone()),
                failure.weak_links.is_empty().then_some(*part),
            )
        };
        let mut strikes: Vec<_> = failure.injections.iter().map(strike).collect();
        strikes.sort();
        let weak_links = failure.weak_links.iter().map(|link| (link.endpoint.clone(), link.flaw)).collect();
        Self {
            injections: strikes.len(),
            rules: failure.rules.iter().cloned().collect(),
            weak_links,
            strikes,
        }
    }
}

fn injected_parts(failure: &FailedTrial) -> BTreeSet<usize> {
    failure.injections.iter().map(|injection| injection.part_index).collect()
}

impl<'a> FindingSet<'a> {
    pub fn new(pool: &'a FaultPool<'a>) -> Self {
        Self { pool, by_cause: BTreeMap::new() }
    }

    /// Shrinks a failure for each rule that it breaks, since two rules can break for different reasons.
    pub fn shrink(&self, failure: &FailedTrial) -> Result<Vec<FailedTrial>> {
        let mut shrunk: Vec<FailedTrial> = Vec::new();
        for rule in &failure.rules {
            if shrunk.iter().all(|smaller| !smaller.rules.contains(rule)) {
                let fails = |injections: &[Injection]| match self.pool.search.options.is_out_of_time() {
                    true => Ok(None),
                    false => self.pool.run_for_rule(failure.seed, injections, rule),
                };
                let mut smaller = shrink(failure.clone(), |failure| &failure.injections, fails)?;
                smaller.rules.sort_by_key(|broken| broken != rule);
                shrunk.push(smaller);
            }
        }
        Ok(shrunk)
    }

    pub fn add(&mut self, failures: Vec<FailedTrial>) -> Result<()> {
        let shrunk = self.pool.search.runner.in_parallel(&failures, |failure| self.shrink(failure))?;
        shrunk.into_iter().flatten().for_each(|failure| self.merge(failure));
        Ok(())
    }

    pub fn merge(&mut self, failure: FailedTrial) {
        self.insert_merged(MergedFailure {
            failures: 1,
            parts: injected_parts(&failure),
            is_minimal: false,
            failure,
        });
    }

    fn insert_merged(&mut self, new: MergedFailure) {
        let cause = FailureCause::of(&new.failure);
        match self.by_cause.get_mut(&cause) {
            Some(known) => {
                (known.failures, known.parts) = (known.failures + new.failures, &known.parts | &new.parts)
            }
            None => drop(self.by_cause.insert(cause, new)),
        }
    }

    /// Tries fewer injections of the same faults at every other site. The shrinker only removes injections.
    fn minimise(&self, mut merged: MergedFailure) -> Result<MergedFailure> {
        let Some(max_faults) = merged.failure.injections.len().checked_sub(1) else {
            return Ok(MergedFailure { is_minimal: true, ..merged });
        };
        let (rule, candidates) =
            (merged.failure.rules[0].clone(), Vec::from_iter(injected_parts(&merged.failure)));
        let max_schedules =
            self.pool.search.runner.target.by_trial_cost(MINIMISE_SCHEDULES, NATIVE_MINIMISE_SCHEDULES);
        let mut smaller = None;
        let tally = ExhaustiveSearch {
            pool: self.pool,
            candidates: &candidates,
            rule: Some(&rule),
            max_faults,
            max_schedules,
        }
        .run("shrink", &[merged.failure.seed], |failures| {
            smaller = failures.into_iter().next();
            Ok(smaller.is_none())
        })?;
        if let Some(mut failure) = smaller {
            failure.rules.sort_by_key(|broken| *broken != rule);
            (merged.parts, merged.failure) = (injected_parts(&failure), failure);
        }
        Ok(MergedFailure {
            is_minimal: tally.complete_to >= merged.failure.injections.len().checked_sub(1),
            ..merged
        })
    }

    pub fn conclude(mut self) -> Result<Vec<ExploreFinding>> {
        for merged in std::mem::take(&mut self.by_cause).into_values() {
            let minimal = self.minimise(merged)?;
            self.insert_merged(minimal);
        }
        let locator = CallLocator::new(&self.pool.search.runner.target);
        Ok(self.by_cause.into_values().map(|merged| finding(self.pool, &locator, merged)).collect())
    }
}

fn finding(
    pool: &FaultPool,
    locator: &CallLocator,
    MergedFailure { failure, failures, parts: seen, is_minimal }: MergedFailure,
) -> ExploreFinding {
    let name = |part: &usize| pool.part(*part).name.clone();
    let pinned = |part: &usize| {
        let own = failure.injections.iter().filter(|injection| injection.part_index == *part);
        FaultPart { at: own.map(|injection| injection.site.clone()).collect(), ..pool.part(*part).clone() }
    };
    let (own, placed) = (injected_parts(&failure), |injection: &Injection| NamedInjection {
        fault: name(&injection.part_index),
        site: injection.site.clone(),
    });
    let injections: Vec<_> = failure.injections.iter().map(placed).collect();
    let digest =
        Digest::of(serde_json::to_vec(&(&injections, &failure.rules, &failure.acts)).expect("plain data"))
            .to_string();
    ExploreFinding {
        name: format!("finding-{}", &digest[..8]),
        seed: failure.seed,
        parts: own.iter().map(pinned).collect(),
        also_by: seen.difference(&own).map(name).collect(),
        injections,
        rules: failure.rules,
        outcome: failure.outcome,
        cause: failure.cause,
        acts: failure.acts,
        minimal: is_minimal,
        weak_links: failure
            .weak_links
            .into_iter()
            .map(|link| LocatedWeakLink::new(link, failures, locator))
            .collect(),
        failures,
        pack: None,
        replay: String::new(),
        fix: String::new(),
    }
}
