//! The faults that a search may inject, and trials in which it steers them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use bulwark_common::InputError;
use bulwark_common::limits::MAX_FAULTS_AT_ONCE;
use bulwark_core::choice::{Choice, Site, Steer, fault_chooser};
use bulwark_core::fault::FaultPart;
use bulwark_core::trace::{EventKind, Outcome, Role, Trace};
use bulwark_rules::verdict::Verdict;
use bulwark_runner::diagnosis::{WeakLink, diagnose};
use bulwark_runner::loaded_fault::{LoadedPart, TrialFaults};

use crate::Search;

/// The most acts of faults that a finding shows.
const ACTS_KEPT: usize = 20;

/// One strike of one fault.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Injection {
    /// The index of the injected part, among those of the search.
    pub part_index: usize,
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
    pub(super) fn new(search: &'a Search<'a>, seeds: &[u64]) -> Result<Self> {
        let (mut names, endpoints) = (BTreeSet::new(), &search.runner.target.endpoints);
        let all = search.faults.iter().flat_map(|fault| &fault.parts);
        let parts: Vec<_> = all
            .filter(|part| !part.part.hits(endpoints).is_empty() && names.insert(&part.part.name))
            .cloned()
            .collect();
        if parts.len() > MAX_FAULTS_AT_ONCE {
            let error = InputError::new(format!(
                "a search takes at most {MAX_FAULTS_AT_ONCE} faults, and this run has {}",
                parts.len()
            ));
            return Err(error.hint("choose some with `--fault`").into());
        }
        let by_chooser =
            parts.iter().enumerate().map(|(index, part)| (fault_chooser(&part.part.name), index)).collect();
        let mut pool = Self { search, parts, unsteerable: BTreeSet::new(), by_chooser };
        let code: Vec<_> = (0..pool.len()).filter(|index| pool.parts[*index].part.is_code()).collect();
        let is_unsteerable = |part: &usize| {
            // Run it unsteered: a part that asks the host makes a draw, and one that does not just acts.
            let trials =
                seeds.iter().map(|seed| pool.run(*seed, &[(*part, None)].into()).map(|(trace, _)| trace));
            let traces = trials.collect::<Result<Vec<_>>>()?;
            let own = || {
                traces
                    .iter()
                    .flat_map(|trace| &trace.choices)
                    .filter(|choice| pool.part_index(choice) == Some(*part))
            };
            Ok(own().all(|choice| choice.site().is_none())
                && (own().next().is_some() || traces.iter().any(Trace::fired)))
        };
        let found = search.runner.in_parallel(&code, is_unsteerable)?;
        pool.unsteerable = code
            .into_iter()
            .zip(found)
            .filter(|(_, is_unsteerable)| *is_unsteerable)
            .map(|(part, _)| part)
            .collect();
        Ok(pool)
    }

    pub fn len(&self) -> usize {
        self.parts.len()
    }

    pub fn part(&self, part: usize) -> &FaultPart {
        &self.parts[part].part
    }

    pub fn names(&self) -> Vec<String> {
        self.parts.iter().map(|part| part.part.name.clone()).collect()
    }

    pub fn is_unsteerable(&self, part: usize) -> bool {
        self.unsteerable.contains(&part)
    }

    pub fn unsteerable_names(&self) -> impl Iterator<Item = &str> {
        self.unsteerable.iter().map(|part| self.part(*part).name.as_str())
    }

    /// Returns the index of the part that made a choice, if a fault made it.
    pub fn part_index(&self, choice: &Choice) -> Option<usize> {
        self.by_chooser.get(&choice.chooser).copied()
    }

    /// Steers a trial to exactly these injections. The other parts given only show where they could strike.
    pub fn steering(&self, injections: &[Injection], observers: &[usize]) -> PartSteering {
        let watching = observers.iter().filter(|part| !self.is_unsteerable(**part));
        let mut steering: PartSteering = watching.map(|part| (*part, Some(Steer::At(Vec::new())))).collect();
        for Injection { part_index: part, site } in injections {
            if let Some(Steer::At(sites)) =
                steering.entry(*part).or_insert_with(|| site.as_ref().map(|_| Steer::At(Vec::new())))
            {
                sites.extend(site.clone());
            }
        }
        steering
    }

    pub fn run(&self, seed: u64, steering: &PartSteering) -> Result<(Trace, Verdict)> {
        let (runner, mut faults) = (self.search.runner, TrialFaults::default());
        steering.iter().for_each(|(part, steer)| faults.add(&self.parts[*part], steer.clone()));
        let (trace, verdict) = runner
            .run_trial_with(self.search.stack, &faults, seed)
            .with_context(|| format!("no verdict on seed {seed}"))?;
        self.search.coverage.add(&trace, &verdict);
        if let Some(gap) = &verdict.gap {
            self.search.gaps.lock().expect("no holder panics").add(gap);
        }
        self.search
            .struck
            .lock()
            .expect("no holder panics")
            .extend(trace.acts(Role::Fault).map(|(name, _)| name.to_owned()));
        Ok((trace, verdict))
    }

    /// Runs a trial with exactly these injections, and returns it if it breaks `rule`.
    pub fn run_for_rule(
        &self,
        seed: u64,
        injections: &[Injection],
        rule: &str,
    ) -> Result<Option<FailedTrial>> {
        let (trace, verdict) = self.run(seed, &self.steering(injections, &[]))?;
        Ok(self
            .failure(seed, &trace, &verdict)
            .filter(|failure| failure.rules.iter().any(|broken| broken == rule)))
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
        let acts: Vec<_> = acts.collect();
        let folded = |same: &[String]| {
            if same.len() > 1 { format!("{} ({} times)", same[0], same.len()) } else { same[0].clone() }
        };
        Some(FailedTrial {
            seed,
            injections: self.injections(trace),
            rules: verdict.broken_rules(target),
            weak_links: diagnose(target, &self.search.profile, trace, verdict),
            outcome: trace.ending.outcome,
            cause: trace.ending.cause.clone(),
            acts: acts.chunk_by(|a, b| a == b).map(folded).take(ACTS_KEPT).collect(),
        })
    }

    /// Lists the injections that struck, which may be fewer than were planned.
    fn injections(&self, trace: &Trace) -> Vec<Injection> {
        let mut injections = Vec::new();
        for choice in trace.choices.iter().filter(|choice| choice.chosen > 0) {
            let Some(part) = self.part_index(choice).filter(|part| !self.is_unsteerable(*part)) else {
                continue;
            };
            match choice.site() {
                None => set_parameter(&mut injections, part, choice, choice.chosen),
                site => injections.push(Injection { part_index: part, site }),
            }
        }
        let acted_unasked = |part: &usize| {
            trace.acts(Role::Fault).any(|(name, _)| name == self.part(*part).name)
                && injections.iter().all(|asked| asked.part_index != *part)
        };
        let whole: Vec<_> = (0..self.len())
            .filter(acted_unasked)
            .map(|part| Injection { part_index: part, site: None })
            .collect();
        [whole, injections].concat()
    }
}

/// Sets a parameter of the part's latest injection.
pub fn set_parameter(injections: &mut [Injection], part: usize, choice: &Choice, option: usize) {
    let latest = injections
        .iter_mut()
        .rfind(|injection| injection.part_index == part)
        .and_then(|injection| injection.site.as_mut());
    latest.into_iter().for_each(|site| _ = site.picks.insert(choice.label.clone(), option));
}
