//! Shrinks failures, and merges those that have one cause.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bulwark_common::seed::Digest;
use bulwark_core::choice::Site;
use bulwark_core::fault::{Enlisted, Fault, Part, Provenance};
use bulwark_core::trace::Outcome;
use bulwark_runner::diagnosis::Flaw;
use bulwark_runner::locate::Locator;
use bulwark_runner::scorecard::FoundLink;
use serde::Serialize;

use crate::exhaustive::Exhaustive;
use crate::roster::{Case, Injection, Roster};
use crate::shrink::shrink;

/// The most schedules to run to show that a finding cannot do with fewer injections.
const PROOF_SCHEDULES: u64 = 2_000;
const NATIVE_PROOF_SCHEDULES: u64 = 20;

#[derive(Serialize)]
pub struct Finding {
    /// The name of the fault that reproduces the finding.
    pub name: String,
    pub seed: u64,
    pub rules: Vec<String>,
    pub outcome: Outcome,
    pub cause: Option<String>,
    /// The injections in the order in which they strike. Empty if the trial fails with no fault at all.
    pub injections: Vec<Placed>,
    /// What the injections did, in words.
    pub acts: Vec<String>,
    /// Whether fewer injections of these faults were tried at every site, and none broke the first rule.
    pub minimal: bool,
    pub weak_links: Vec<FoundLink>,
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
    pub parts: Vec<Part>,
}

impl Finding {
    /// Returns the fault that reproduces the finding, or `None` if it needs no fault.
    pub fn fault(&self) -> Option<Fault> {
        let faults: Vec<_> = self.injections.iter().map(|placed| placed.fault.as_str()).collect();
        (!self.parts.is_empty()).then(|| Fault {
            name: self.name.clone(),
            about: Some(format!("Found by a search: {}.", faults.join(", then "))),
            provenance: Provenance::Manifest,
            enlisted: Enlisted::ByName,
            implied: false,
            parts: self.parts.clone(),
            pick: None,
        })
    }
}

#[derive(Serialize)]
pub struct Placed {
    pub fault: String,
    #[serde(flatten)]
    pub site: Option<Site>,
}

/// The key by which failures are merged: the same rules, weak links and struck endpoints.
/// If there is no weak link, the faults must be the same too.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cause {
    injections: usize,
    rules: BTreeSet<String>,
    weak_links: BTreeSet<(Option<String>, Flaw)>,
    strikes: Vec<(Option<String>, Option<usize>)>,
}

struct Merged {
    case: Case,
    failures: u64,
    actors: BTreeSet<usize>,
    is_minimal: bool,
}

pub struct Findings<'a> {
    roster: &'a Roster<'a>,
    by_cause: BTreeMap<Cause, Merged>,
}

impl Cause {
    fn of(case: &Case) -> Self {
        let strike = |Injection { actor, site }: &Injection| {
            (
                site.as_ref().and_then(|site| site.endpoint.clone()),
                case.weak_links.is_empty().then_some(*actor),
            )
        };
        let mut strikes: Vec<_> = case.injections.iter().map(strike).collect();
        strikes.sort();
        let weak_links = case.weak_links.iter().map(|link| (link.endpoint.clone(), link.flaw)).collect();
        Self { injections: strikes.len(), rules: case.rules.iter().cloned().collect(), weak_links, strikes }
    }
}

fn actors(case: &Case) -> BTreeSet<usize> {
    case.injections.iter().map(|injection| injection.actor).collect()
}

impl<'a> Findings<'a> {
    pub fn new(roster: &'a Roster<'a>) -> Self {
        Self { roster, by_cause: BTreeMap::new() }
    }

    /// Shrinks a failure for each rule that it breaks, since two rules can break for different reasons.
    pub fn shrink(&self, case: &Case) -> Result<Vec<Case>> {
        let mut shrunk: Vec<Case> = Vec::new();
        for rule in &case.rules {
            if shrunk.iter().all(|smaller| !smaller.rules.contains(rule)) {
                let fails = |injections: &[Injection]| match self.roster.search.plan.is_out_of_time() {
                    true => Ok(None),
                    false => self.roster.breaks(case.seed, injections, rule),
                };
                let mut smaller = shrink(case.clone(), |case| &case.injections, fails)?;
                smaller.rules.sort_by_key(|broken| broken != rule);
                shrunk.push(smaller);
            }
        }
        Ok(shrunk)
    }

    pub fn add(&mut self, failures: Vec<Case>) -> Result<()> {
        let shrunk = self.roster.search.arena.in_parallel(&failures, |case| self.shrink(case))?;
        shrunk.into_iter().flatten().for_each(|case| self.merge(case));
        Ok(())
    }

    pub fn merge(&mut self, case: Case) {
        self.absorb(Merged { failures: 1, actors: actors(&case), is_minimal: false, case });
    }

    fn absorb(&mut self, new: Merged) {
        let cause = Cause::of(&new.case);
        match self.by_cause.get_mut(&cause) {
            Some(known) => {
                (known.failures, known.actors) = (known.failures + new.failures, &known.actors | &new.actors)
            }
            None => drop(self.by_cause.insert(cause, new)),
        }
    }

    /// Tries fewer injections of the same faults at every other site. The shrinker only removes injections.
    fn minimise(&self, mut merged: Merged) -> Result<Merged> {
        let Some(max_faults) = merged.case.injections.len().checked_sub(1) else {
            return Ok(Merged { is_minimal: true, ..merged });
        };
        let (rule, cast) = (merged.case.rules[0].clone(), Vec::from_iter(actors(&merged.case)));
        let max_schedules =
            self.roster.search.arena.target.by_trial_cost(PROOF_SCHEDULES, NATIVE_PROOF_SCHEDULES);
        let mut smaller = None;
        let tally =
            Exhaustive { roster: self.roster, cast: &cast, rule: Some(&rule), max_faults, max_schedules }
                .run("shrink", &[merged.case.seed], |failures| {
                    smaller = failures.into_iter().next();
                    Ok(smaller.is_none())
                })?;
        if let Some(mut case) = smaller {
            case.rules.sort_by_key(|broken| *broken != rule);
            (merged.actors, merged.case) = (actors(&case), case);
        }
        Ok(Merged { is_minimal: tally.complete_to >= merged.case.injections.len().checked_sub(1), ..merged })
    }

    pub fn conclude(mut self) -> Result<Vec<Finding>> {
        for merged in std::mem::take(&mut self.by_cause).into_values() {
            let minimal = self.minimise(merged)?;
            self.absorb(minimal);
        }
        let locator = Locator::new(&self.roster.search.arena.target);
        Ok(self.by_cause.into_values().map(|merged| finding(self.roster, &locator, merged)).collect())
    }
}

fn finding(
    roster: &Roster,
    locator: &Locator,
    Merged { case, failures, actors: seen, is_minimal }: Merged,
) -> Finding {
    let name = |actor: &usize| roster.part(*actor).name.clone();
    let pinned = |actor: &usize| {
        let own = case.injections.iter().filter(|injection| injection.actor == *actor);
        Part { at: own.map(|injection| injection.site.clone()).collect(), ..roster.part(*actor).clone() }
    };
    let (own, placed) = (actors(&case), |injection: &Injection| Placed {
        fault: name(&injection.actor),
        site: injection.site.clone(),
    });
    let injections: Vec<_> = case.injections.iter().map(placed).collect();
    let digest = Digest::of(serde_json::to_vec(&(&injections, &case.rules, &case.acts)).expect("plain data"))
        .to_string();
    Finding {
        name: format!("finding-{}", &digest[..8]),
        seed: case.seed,
        parts: own.iter().map(pinned).collect(),
        also_by: seen.difference(&own).map(name).collect(),
        injections,
        rules: case.rules,
        outcome: case.outcome,
        cause: case.cause,
        acts: case.acts,
        minimal: is_minimal,
        weak_links: case.weak_links.into_iter().map(|link| FoundLink::new(link, failures, locator)).collect(),
        failures,
        pack: None,
        replay: String::new(),
        fix: String::new(),
    }
}
