//! Shrinks failures, and merges those that have one cause.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bulwark_common::seed::Digest;
use bulwark_core::choice::Site;
use bulwark_core::fault::{Fault, FaultPart};
use bulwark_core::trace::Outcome;
use bulwark_runner::{CallLocator, LocatedWeakLink, WeakLink, WeakLinkKind, found_fault};
use itertools::Itertools;
use serde::Serialize;

use crate::exhaustive::ExhaustiveSearch;
use crate::pool::{FailedTrial, FaultPool, Injection};
use crate::shrink::shrink;

/// The most schedules to run to show that a finding cannot do with fewer injections.
const MAX_SCHEDULES: u64 = 2_000;
const MAX_NATIVE_SCHEDULES: u64 = 20;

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
        let faults = self.injections.iter().map(|injection| &injection.fault).join(", then ");
        let about = Some(format!("Found by a search: {faults}."));
        (!self.parts.is_empty()).then(|| found_fault(self.name.clone(), about, self.parts.clone()))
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
        let strike = |Injection { part, site }: &Injection| {
            let endpoint = site.as_ref().and_then(|site| site.endpoint.clone());
            (endpoint, failure.weak_links.is_empty().then_some(*part))
        };
        Self {
            injections: failure.injections.len(),
            rules: failure.rules.iter().cloned().collect(),
            weak_links: failure.weak_links.iter().map(|link| (link.endpoint.clone(), link.flaw)).collect(),
            strikes: failure.injections.iter().map(strike).sorted().collect(),
        }
    }
}

fn injected_parts(failure: &FailedTrial) -> BTreeSet<usize> {
    failure.injections.iter().map(|injection| injection.part).collect()
}

impl<'a> FindingSet<'a> {
    pub fn new(pool: &'a FaultPool<'a>) -> Self {
        Self { pool, by_cause: BTreeMap::new() }
    }

    /// Shrinks a failure for each rule that it breaks, since two rules can break for different reasons.
    pub fn shrink(&self, failure: &FailedTrial) -> Result<Vec<FailedTrial>> {
        let (pool, seed) = (self.pool, failure.seed);
        let mut shrunk: Vec<FailedTrial> = Vec::new();
        for rule in &failure.rules {
            if shrunk.iter().all(|smaller| !smaller.rules.contains(rule)) {
                let fails = |injections: &[Injection]| {
                    if pool.search.is_out_of_time() {
                        return Ok(None);
                    }
                    let (trace, verdict) = pool.run(seed, &pool.steering(injections, &[]))?;
                    Ok(pool.failure(seed, &trace, &verdict).filter(|failure| failure.rules.contains(rule)))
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
        let parts = injected_parts(&failure);
        self.insert_merged(MergedFailure { failure, failures: 1, parts, is_minimal: false });
    }

    fn insert_merged(&mut self, new: MergedFailure) {
        let cause = FailureCause::of(&new.failure);
        if let Some(known) = self.by_cause.get_mut(&cause) {
            known.failures += new.failures;
            known.parts.extend(new.parts);
        } else {
            self.by_cause.insert(cause, new);
        }
    }

    /// Tries fewer injections of the same faults at every other site. The shrinker only removes injections.
    fn minimise(&self, mut merged: MergedFailure) -> Result<MergedFailure> {
        let Some(max_faults) = merged.failure.injections.len().checked_sub(1) else {
            return Ok(MergedFailure { is_minimal: true, ..merged });
        };
        let (pool, rule) = (self.pool, merged.failure.rules[0].clone());
        let candidates = Vec::from_iter(injected_parts(&merged.failure));
        let max_schedules = pool.search.runner.target.by_trial_cost(MAX_SCHEDULES, MAX_NATIVE_SCHEDULES);
        let walk = ExhaustiveSearch { pool, candidates, rule: Some(&rule), max_faults, max_schedules };
        let mut smaller = None;
        let tally = walk.run("shrink", &[merged.failure.seed], |failures| {
            smaller = failures.into_iter().next();
            Ok(smaller.is_none())
        })?;
        if let Some(mut failure) = smaller {
            failure.rules.sort_by_key(|broken| *broken != rule);
            (merged.parts, merged.failure) = (injected_parts(&failure), failure);
        }
        merged.is_minimal = tally.complete_to >= merged.failure.injections.len().checked_sub(1);
        Ok(merged)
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

fn finding(pool: &FaultPool, locator: &CallLocator, merged: MergedFailure) -> ExploreFinding {
    let MergedFailure { failure, failures, parts: seen, is_minimal } = merged;
    let name = |part: &usize| pool.part(*part).name.clone();
    let pinned = |part: &usize| {
        let own = failure.injections.iter().filter(|injection| injection.part == *part);
        FaultPart { at: own.map(|injection| injection.site.clone()).collect(), ..pool.part(*part).clone() }
    };
    let named =
        |Injection { part, site }: &Injection| NamedInjection { fault: name(part), site: site.clone() };
    let (own, injections) = (injected_parts(&failure), failure.injections.iter().map(named).collect_vec());
    let identity = serde_json::to_vec(&(&injections, &failure.rules, &failure.acts)).expect("plain data");
    let locate = |link: WeakLink| {
        let location = locator.find(link.endpoint.as_deref());
        LocatedWeakLink::new(link, failures, location, &failure.waits)
    };
    ExploreFinding {
        name: format!("finding-{}", Digest::of(identity).prefix(8)),
        seed: failure.seed,
        parts: own.iter().map(pinned).collect(),
        also_by: seen.difference(&own).map(name).collect(),
        injections,
        rules: failure.rules,
        outcome: failure.outcome,
        cause: failure.cause,
        acts: failure.acts,
        minimal: is_minimal,
        weak_links: failure.weak_links.into_iter().map(locate).collect(),
        failures,
        pack: None,
        replay: String::new(),
        fix: String::new(),
    }
}
