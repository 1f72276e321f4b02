//! The faults that a search may inject, and trials in which it steers them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use bulwark_common::InputError;
use bulwark_common::limits::MAX_FAULTS_AT_ONCE;
use bulwark_core::choice::{Choice, Site, Steer, fault_chooser};
use bulwark_core::fault::Part;
use bulwark_core::trace::{Happening, Outcome, Role, Trace};
use bulwark_rules::verdict::Verdict;
use bulwark_runner::attack::{Actor, Staging};
use bulwark_runner::diagnosis::{WeakLink, diagnose};

use crate::Search;

/// The most acts of faults that a finding shows.
const ACTS_KEPT: usize = 20;

/// One strike of one fault.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Injection {
    /// The index of the injected part, among those of the search.
    pub actor: usize,
    /// Where it strikes. `None` for a fault that cannot be steered, which is injected as a whole.
    pub site: Option<Site>,
}

/// A trial that failed, and the injections that struck in it.
#[derive(Debug, Clone)]
pub struct Case {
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
pub struct Roster<'a> {
    pub(super) search: &'a Search<'a>,
    pub actors: Vec<Actor>,
    /// Components that never ask the host whether to strike, and so cannot be steered.
    blunt: BTreeSet<usize>,
    by_chooser: BTreeMap<String, usize>,
}

/// The parts that are in a trial, by index, each with its steering if it can be steered.
pub type Orders = BTreeMap<usize, Option<Steer>>;

impl<'a> Roster<'a> {
    /// Collects each distinct part of the run's faults. `seeds` are used to test which can be steered.
    pub(super) fn new(search: &'a Search<'a>, seeds: &[u64]) -> Result<Self> {
        let (mut names, endpoints) = (BTreeSet::new(), &search.arena.target.endpoints);
        let all = search.attacks.iter().flat_map(|attack| &attack.actors);
        let actors: Vec<_> = all
            .filter(|actor| !actor.part.hits(endpoints).is_empty() && names.insert(&actor.part.name))
            .cloned()
            .collect();
        if actors.len() > MAX_FAULTS_AT_ONCE {
            let error = InputError::new(format!(
                "a search takes at most {MAX_FAULTS_AT_ONCE} faults, and this run has {}",
                actors.len()
            ));
            return Err(error.hint("choose some with `--fault`").into());
        }
        let by_chooser = actors
            .iter()
            .enumerate()
            .map(|(index, actor)| (fault_chooser(&actor.part.name), index))
            .collect();
        let mut roster = Self { search, actors, blunt: BTreeSet::new(), by_chooser };
        let code: Vec<_> = (0..roster.len()).filter(|index| roster.actors[*index].part.is_code()).collect();
        let is_blunt = |actor: &usize| {
            // Run it unsteered: a part that asks the host makes a draw, and one that does not just acts.
            let trials =
                seeds.iter().map(|seed| roster.run(*seed, &[(*actor, None)].into()).map(|(trace, _)| trace));
            let traces = trials.collect::<Result<Vec<_>>>()?;
            let own = || {
                traces
                    .iter()
                    .flat_map(|trace| &trace.choices)
                    .filter(|choice| roster.actor(choice) == Some(*actor))
            };
            Ok(own().all(|choice| choice.site().is_none())
                && (own().next().is_some() || traces.iter().any(Trace::fired)))
        };
        let found = search.arena.in_parallel(&code, is_blunt)?;
        roster.blunt =
            code.into_iter().zip(found).filter(|(_, is_blunt)| *is_blunt).map(|(actor, _)| actor).collect();
        Ok(roster)
    }

    pub fn len(&self) -> usize {
        self.actors.len()
    }

    pub fn part(&self, actor: usize) -> &Part {
        &self.actors[actor].part
    }

    pub fn names(&self) -> Vec<String> {
        self.actors.iter().map(|actor| actor.part.name.clone()).collect()
    }

    pub fn is_blunt(&self, actor: usize) -> bool {
        self.blunt.contains(&actor)
    }

    pub fn blunt_names(&self) -> impl Iterator<Item = &str> {
        self.blunt.iter().map(|actor| self.part(*actor).name.as_str())
    }

    /// Returns the index of the part that made a choice, if a fault made it.
    pub fn actor(&self, choice: &Choice) -> Option<usize> {
        self.by_chooser.get(&choice.chooser).copied()
    }

    /// Steers a trial to exactly these injections. The other parts given only show where they could strike.
    pub fn orders(&self, injections: &[Injection], bystanders: &[usize]) -> Orders {
        let watching = bystanders.iter().filter(|actor| !self.is_blunt(**actor));
        let mut orders: Orders = watching.map(|actor| (*actor, Some(Steer::At(Vec::new())))).collect();
        for Injection { actor, site } in injections {
            if let Some(Steer::At(sites)) =
                orders.entry(*actor).or_insert_with(|| site.as_ref().map(|_| Steer::At(Vec::new())))
            {
                sites.extend(site.clone());
            }
        }
        orders
    }

    pub fn run(&self, seed: u64, orders: &Orders) -> Result<(Trace, Verdict)> {
        let (arena, mut staging) = (self.search.arena, Staging::default());
        orders.iter().for_each(|(actor, steer)| staging.add(&self.actors[*actor], steer.clone()));
        let (trace, verdict) = arena
            .staged_trial(self.search.build, &staging, seed)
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
    pub fn breaks(&self, seed: u64, injections: &[Injection], rule: &str) -> Result<Option<Case>> {
        let (trace, verdict) = self.run(seed, &self.orders(injections, &[]))?;
        Ok(self.case(seed, &trace, &verdict).filter(|case| case.rules.iter().any(|broken| broken == rule)))
    }

    /// Describes a trial's failure, or returns `None` if it did not fail.
    pub fn case(&self, seed: u64, trace: &Trace, verdict: &Verdict) -> Option<Case> {
        if !verdict.failed() {
            return None;
        }
        let target = &self.search.arena.target;
        let acts = trace.events.iter().filter_map(|event| match &event.happening {
            Happening::Acted { by, endpoint, what } if by.role == Role::Fault => {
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
        Some(Case {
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
            let Some(actor) = self.actor(choice).filter(|actor| !self.is_blunt(*actor)) else { continue };
            match choice.site() {
                None => pick(&mut injections, actor, choice, choice.chosen),
                site => injections.push(Injection { actor, site }),
            }
        }
        let acted_unasked = |actor: &usize| {
            trace.acts(Role::Fault).any(|(name, _)| name == self.part(*actor).name)
                && injections.iter().all(|asked| asked.actor != *actor)
        };
        let whole: Vec<_> =
            (0..self.len()).filter(acted_unasked).map(|actor| Injection { actor, site: None }).collect();
        [whole, injections].concat()
    }
}

/// Sets a parameter of the part's latest injection.
pub fn pick(injections: &mut [Injection], actor: usize, choice: &Choice, option: usize) {
    let latest = injections
        .iter_mut()
        .rfind(|injection| injection.actor == actor)
        .and_then(|injection| injection.site.as_mut());
    latest.into_iter().for_each(|site| _ = site.picks.insert(choice.label.clone(), option));
}
