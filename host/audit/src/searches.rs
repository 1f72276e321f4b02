//! Passes 1, 4 and 5 of the audit: Red's attack, the swarm and the exhaustive search. None needs a model.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_common::http::Effect;
use bulwark_common::text::{NAMES_LISTED, count, listed};
use bulwark_explore::Exploration;
use bulwark_generate::spec;
use bulwark_red::Red;
use bulwark_rules::coverage::untested_rules;
use bulwark_runner::locate::Locator;
use serde_json::json;

use crate::checkpoint::Work;
use crate::finding::{Discarded, Finding, Lead};
use crate::{Audit, Pass};

const SEEDS_KEPT: usize = 3;

impl Audit<'_> {
    pub(super) fn reconnoitre(&self) -> Result<Work> {
        let (target, mut work) = (&self.arena.target, Work::default());
        let (red, scorecard) = Red::attack(self.arena, self.plan.seed, self.plan.trials)?;
        let named = scorecard.faults.iter().map(|fault| (Some(&fault.name), &fault.score));
        for (fault, score) in std::iter::once((None, &scorecard.baseline)).chain(named) {
            let mut by_rules = BTreeMap::<_, Vec<_>>::new();
            score
                .failures
                .iter()
                .for_each(|failure| by_rules.entry(&failure.rules).or_default().push(failure.seed));
            // Put the trials that break the most rules first, so that the others count as their duplicates.
            let mut groups: Vec<_> = by_rules.into_iter().collect();
            groups.sort_by_key(|(rules, _)| std::cmp::Reverse(rules.len()));
            for (rules, seeds) in groups {
                let seeds = seeds.into_iter().take(SEEDS_KEPT).collect();
                work.leads.push(Lead {
                    rule: rules.first().cloned(),
                    faults: vec![json!(fault)],
                    seeds,
                    ..Lead::default()
                });
            }
            let under = fault.map_or("With no fault".into(), |name| format!("Under `{name}`"));
            work.notes.extend(
                (score.failed() > 0)
                    .then(|| format!("{under}, {} of {} trials fail.", score.failed(), score.trials)),
            );
            work.notes.extend(
                score.unanswered.first().map(|first| {
                    format!("{under}, {} met a gap: {}.", count(score.gaps, "trial"), first.gap)
                }),
            );
        }
        let (mut keyless, mut unbound, mut uncalled) = (Vec::new(), Vec::new(), Vec::new());
        for (index, endpoint) in target.endpoints.iter().enumerate() {
            let name = || format!("`{}`", endpoint.name);
            if endpoint.effect == Effect::Write && endpoint.idempotency_header.is_none() {
                keyless.push(name());
            }
            if !self.arena.attacks.iter().any(|attack| attack.fault.is_bound_to(endpoint)) {
                unbound.push(name());
            }
            if !red.profile.endpoints.contains_key(&index) {
                uncalled.push(name());
            }
        }
        for (names, fact) in [
            (keyless, "is a write with no idempotency key"),
            (unbound, "has no fault bound to it"),
            (uncalled, "is called by no clean trial"),
        ] {
            match names.len() {
                0..=NAMES_LISTED => work.notes.extend(names.iter().map(|name| format!("{name} {fact}."))),
                _ => work.notes.push(format!("Each of these {fact}: {}.", listed(&names, NAMES_LISTED))),
            }
        }
        work.notes.extend(untested_rules(&scorecard.rules, |rule| {
            format!("No trial put \"{}\" to the test.", rule.says)
        }));
        work.notes.extend(
            scorecard
                .faults
                .iter()
                .filter(|fault| fault.score.fired == 0)
                .map(|fault| format!("`{}` never fired.", fault.name)),
        );
        work.doubts = scorecard.doubts();
        Ok(work)
    }

    fn extent(exploration: &Exploration) -> Vec<String> {
        let swarm = exploration
            .swarm
            .iter()
            .map(|swarm| format!("{} of {} failed.", swarm.failed, count(swarm.trials, "trial")));
        let exhaustive = exploration.exhaustive.iter().map(|search| {
            let reach = match search.complete_to {
                Some(most) if most == search.max_faults => {
                    format!("every placement of up to {}", count(most as u64, "injection"))
                }
                Some(most) => format!(
                    "every placement of up to {} only, before a limit",
                    count(most as u64, "injection")
                ),
                None => "not even the clean trials, before a limit".into(),
            };
            format!(
                "{} of {} failed: {reach}, on {}.",
                search.failed,
                count(exploration.schedules, "schedule"),
                count(search.scenario_seeds.len() as u64, "seed")
            )
        });
        let gaps = exploration
            .gaps
            .gap
            .iter()
            .map(|gap| format!("{} met a gap: {gap}.", count(exploration.gaps.gaps, "trial")));
        swarm.chain(exhaustive).chain(gaps).collect()
    }

    /// Runs the swarm or the exhaustive search, and confirms each failure as pass 3 confirms a model's claim.
    pub(super) fn search(&self, pass: Pass) -> Result<Work> {
        let (arena, plan, time_used) = (self.arena, self.plan, (self.plan.start_clock)());
        let is_swarm = pass == Pass::Swarm;
        let search = bulwark_explore::Plan {
            seed: plan.seed,
            swarm_trials: if is_swarm { plan.trials * arena.target.by_trial_cost(10, 2) } else { 0 },
            max_faults: if is_swarm { 0 } else { plan.max_faults },
            scenarios: arena.target.by_trial_cost(4, 1) as usize,
            max_schedules: plan.trials * arena.target.by_trial_cost(100, 5),
            time_used: &*time_used,
        };
        let exploration = bulwark_explore::run(arena, &search)?;
        let (profile, locator) = (self.profile()?, Locator::new(&arena.target));
        let mut work = Work { notes: Self::extent(&exploration), ..Work::default() };
        let in_pass = format!("In pass {}", pass.number());
        work.doubts
            .extend(exploration.gaps.gap.iter().map(|gap| format!("{in_pass}, a trial met a gap: {gap}.")));
        for found in exploration.findings {
            let (fault, injections) =
                (found.fault(), Vec::from_iter(found.injections.iter().map(|placed| placed.fault.clone())));
            match spec::confirm(arena, &profile, fault.as_ref(), &[found.seed], None)? {
                Ok(confirmed) => work.findings.push(
                    Finding::new(arena, &locator, fault.as_ref(), confirmed, pass).of_a_search(injections),
                ),
                Err(reason) => {
                    let claim =
                        format!("\"{}\" breaks under `{}`", found.rules[0], injections.join("`, then `"));
                    work.doubts.push(format!("{in_pass}, a trial failed and then did not repeat: {claim}."));
                    work.discarded.push(Discarded { claim, reason, opinions: Vec::new() });
                }
            }
        }
        Ok(work)
    }
}
