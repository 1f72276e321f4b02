//! The faults that a search may inject, and trials in which it steers them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use bulwark_common::InputError;
use bulwark_common::limits::MAX_FAULTS_AT_ONCE;
use bulwark_core::choice::{Choice, Site, Steer, fault_chooser};
use bulwark_core::fault::FaultPart;
use bulwark_core::trace::{EventKind, Outcome, Role, Trace};
use bulwark_rules::verdict::Verdict;
use bulwark_runner::{LoadedFault, LoadedPart, TrialFaults, Wait, WeakLink, diagnose, waits};
use itertools::Itertools;

use crate::search::Search;

/// The most acts of faults that a finding shows.
const ACTS_KEPT: usize = 20;

/// One strike of one fault.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Injection {
    /// The index of the injected part, among those of the search.
    pub part: usize,
    /// Where it strikes. `None` for a fault that cannot be steered, which is injected as a whole.
    pub site: Option<Site>,
}

/// A trial that failed, and the injections that struck in it.
#[derive(Debug, Clone)]
pub struct FailedTrial {
    pub seed: u64,
    /// The injections, in the order in which they struck.
    pub injections: Vec<Injection>,
    pub rules: Vec<String>,
    pub weak_links: BTreeSet<WeakLink>,
    pub waits: BTreeMap<String, Wait>,
    pub outcome: Outcome,
    pub cause: Option<String>,
    /// What the faults did, in words.
    pub acts: Vec<String>,
}

#[derive(Clone)]
pub struct FaultPool<'a> {
    pub(super) search: &'a Search<'a>,
    pub parts: Vec<LoadedPart>,
    /// Components that never ask the host whether to strike, and so cannot be steered.
    unsteerable: BTreeSet<usize>,
    by_chooser: BTreeMap<String, usize>,
}

/// The parts that are in a trial, by index, each with its steering if it can be steered.
pub type PartSteering = BTreeMap<usize, Option<Steer>>;

impl<'a> FaultPool<'a> {
    /// Collects each distinct part of the run's faults. `seeds` are used to test which can be steered.
    pub(super) fn new(search: &'a Search<'a>, faults: &[LoadedFault], seeds: &[u64]) -> Result<Self> {
        let all = faults.iter().flat_map(|fault| &fault.parts);
        let bound = all.filter(|part| !part.part.hits(&search.runner.target.endpoints).is_empty());
        let parts = bound.unique_by(|part| part.part.name.clone()).cloned().collect_vec();
        if parts.len() > MAX_FAULTS_AT_ONCE {
            let limit = format!("a search takes at most {MAX_FAULTS_AT_ONCE} faults");
            let error = InputError::new(format!("{limit}, and this run has {}", parts.len()));
            bail!(error.hint("choose some with `--fault`"));
        }
        let by_chooser = parts.iter().map(|part| fault_chooser(&part.part.name)).zip(0..).collect();
        let pool = Self { search, parts, unsteerable: BTreeSet::new(), by_chooser };
        let components = pool.parts.iter().positions(|part| part.part.is_code()).collect_vec();
        let unsteerable = search.runner.in_parallel(&components, |&part| {
            // Run it unsteered: a part that asks the host makes a draw, and one that does not just acts.
            let trials: Vec<_> =
                seeds.iter().map(|seed| pool.run(*seed, &[(part, None)].into())).try_collect()?;
            let choices = trials.iter().flat_map(|(trace, _)| &trace.choices);
            let own = choices.filter(|choice| pool.part_index(choice) == Some(part)).collect_vec();
            let has_run = !own.is_empty() || trials.iter().any(|(trace, _)| trace.fired());
            Ok((has_run && own.iter().all(|choice| choice.site().is_none())).then_some(part))
        })?;
        Ok(Self { unsteerable: unsteerable.into_iter().flatten().collect(), ..pool })
    }

    pub fn len(&self) -> usize {
        self.parts.len()
    }

    pub fn part(&self, part: usize) -> &FaultPart {
        &self.parts[part].part
    }

    pub fn is_unsteerable(&self, part: usize) -> bool {
        self.unsteerable.contains(&part)
    }

    pub fn unsteerable_names(&self) -> impl Iterator<Item = &str> {
        self.unsteerable.iter().map(|part| self.part(*part).name.as_str())
    }

    /// Returns the index of the part that made a choice, if a fault that can be steered made it.
    pub fn part_index(&self, choice: &Choice) -> Option<usize> {
        self.by_chooser.get(&choice.chooser).copied().filter(|part| !self.is_unsteerable(*part))
    }

    /// Steers a trial to exactly these injections. The other parts given only show where they could strike.
    pub fn steering(&self, injections: &[Injection], observers: &[usize]) -> PartSteering {
        let watching = observers.iter().filter(|part| !self.is_unsteerable(**part));
        let mut steering: PartSteering = watching.map(|part| (*part, Some(Steer::At(Vec::new())))).collect();
        for Injection { part, site } in injections {
            let steer = steering.entry(*part).or_insert_with(|| site.as_ref().map(|_| Steer::At(Vec::new())));
            if let Some(Steer::At(sites)) = steer {
                sites.extend(site.clone());
            }
        }
        steering
    }

    pub fn run(&self, seed: u64, steering: &PartSteering) -> Result<(Trace, Verdict)> {
        let (search, mut faults) = (self.search, TrialFaults::default());
        steering.iter().for_each(|(part, steer)| faults.add(&self.parts[*part], steer.clone()));
        let trial = search.runner.run_trial_with(search.stack, &faults, seed);
        let (trace, verdict) = trial.with_context(|| format!("no verdict on seed {seed}"))?;
        search.coverage.add(&trace, &verdict);
        if let Some(gap) = &verdict.gap {
            search.gaps.lock().add(gap);
        }
        search.struck.lock().extend(trace.acts(Role::Fault).map(|(name, _)| name.to_owned()));
        Ok((trace, verdict))
    }

    /// Describes a trial's failure, or returns `None` if it did not fail.
    pub fn failure(&self, seed: u64, trace: &Trace, verdict: &Verdict) -> Option<FailedTrial> {
        if !verdict.failed() {
            return None;
        }
        let target = &self.search.runner.target;
        let acts = trace.events.iter().filter_map(|event| match &event.kind {
            EventKind::Acted { by, endpoint, what } if by.role == Role::Fault => {
                let place =
                    endpoint.map_or(String::new(), |index| format!(" on {}", target.endpoints[index].name));
                Some(format!("{}{place}: {what}", by.name))
            }
            _ => None,
        });
        let folded = |(times, act)| if times > 1 { format!("{act} ({times} times)") } else { act };
        Some(FailedTrial {
            seed,
            injections: self.injections(trace),
            rules: verdict.broken_rules(target),
            weak_links: diagnose(target, &self.search.profile, trace, verdict),
            waits: waits(target, trace),
            outcome: trace.ending.outcome,
            cause: trace.ending.cause.clone(),
            acts: acts.dedup_with_count().map(folded).take(ACTS_KEPT).collect(),
        })
    }

    /// Lists the injections that struck, which may be fewer than were planned.
    fn injections(&self, trace: &Trace) -> Vec<Injection> {
        let mut injections = Vec::new();
        for choice in trace.choices.iter().filter(|choice| choice.chosen > 0) {
            let Some(part) = self.part_index(choice) else { continue };
            match choice.site() {
                None => set_parameter(&mut injections, part, choice, choice.chosen),
                site => injections.push(Injection { part, site }),
            }
        }
        let acted_unasked = |part: &usize| {
            trace.acts(Role::Fault).any(|(name, _)| name == self.part(*part).name)
                && injections.iter().all(|asked| asked.part != *part)
        };
        let whole = (0..self.len()).filter(acted_unasked).map(|part| Injection { part, site: None });
        [whole.collect(), injections].concat()
    }
}

/// Sets a parameter of the part's latest injection.
pub fn set_parameter(injections: &mut [Injection], part: usize, choice: &Choice, option: usize) {
    let latest = injections.iter_mut().rfind(|injection| injection.part == part);
    if let Some(Injection { site: Some(site), .. }) = latest {
        site.picks.insert(choice.label.clone(), option);
    }
}
