//! Passes 1, 4 and 5 of the audit: Red's attack, the swarm and the exhaustive search. None needs a model.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_common::http::Effect;
use bulwark_common::text::{NAMES_LISTED, count, join_limited};
use bulwark_explore::ExploreReport;
use bulwark_generate::spec;
use bulwark_red::Red;
use bulwark_rules::coverage::untested_rules;
use bulwark_runner::locate::CallLocator;
use serde_json::json;

use crate::checkpoint::PassResult;
use crate::finding::{AuditFinding, AuditLead, DiscardedClaim};
use crate::{AuditPass, Auditor};

const SEEDS_KEPT: usize = 3;

impl Auditor<'_> {
    pub(super) fn run_reconnaissance(&self) -> Result<PassResult> {
        let (target, mut work) = (&self.runner.target, PassResult::default());
        let (red, scorecard) = Red::attack(self.runner, self.options.seed, self.options.trials)?;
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
                work.leads.push(AuditLead {
                    rule: rules.first().cloned(),
                    faults: vec![json!(fault)],
                    seeds,
                    ..AuditLead::default()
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
            if !self.runner.faults.iter().any(|loaded| loaded.definition.is_bound_to(endpoint)) {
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
                _ => {
                    work.notes.push(format!("Each of these {fact}: {}.", join_limited(&names, NAMES_LISTED)))
                }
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

    fn describe_search(exploration: &ExploreReport) -> Vec<String> {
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
    pub(super) fn run_search(&self, pass: AuditPass) -> Result<PassResult> {
        let (runner, plan, time_used) = (self.runner, self.options, (self.options.start_timer)());
        let is_swarm = pass == AuditPass::Swarm;
        let search = bulwark_explore::ExploreOptions {
            seed: plan.seed,
            swarm_trials: if is_swarm { plan.trials * runner.target.by_trial_cost(10, 2) } else { 0 },
            max_faults: if is_swarm { 0 } else { plan.max_faults },
            scenarios: runner.target.by_trial_cost(4, 1) as usize,
            max_schedules: plan.trials * runner.target.by_trial_cost(100, 5),
            time_used: &*time_used,
        };
        let exploration = bulwark_explore::run(runner, &search)?;
        let (profile, locator) = (self.profile()?, CallLocator::new(&runner.target));
        let mut work = PassResult { notes: Self::describe_search(&exploration), ..PassResult::default() };
        let in_pass = format!("In pass {}", pass.number());
        work.doubts
            .extend(exploration.gaps.gap.iter().map(|gap| format!("{in_pass}, a trial met a gap: {gap}.")));
        for found in exploration.findings {
            let (fault, injections) =
                (found.fault(), Vec::from_iter(found.injections.iter().map(|placed| placed.fault.clone())));
            match spec::confirm(runner, &profile, fault.as_ref(), &[found.seed], None)? {
                Ok(confirmed) => work.findings.push(
                    AuditFinding::new(runner, &locator, fault.as_ref(), confirmed, pass)
                        .with_injections(injections),
                ),
                Err(reason) => {
                    let claim =
                        format!("\"{}\" breaks under `{}`", found.rules[0], injections.join("`, then `"));
                    work.doubts.push(format!("{in_pass}, a trial failed and then did not repeat: {claim}."));
                    work.discarded.push(DiscardedClaim { claim, reason, opinions: Vec::new() });
                }
            }
        }
        Ok(work)
    }
}
