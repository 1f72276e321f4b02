//! Passes 1, 4 and 5 of the audit: Red's attack, the swarm and the exhaustive search. None needs a model.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::iter::once;

use anyhow::Result;
use bulwark_common::http::Effect;
use bulwark_common::text::{NAMES_LISTED, count, join_limited};
use bulwark_explore::{ExploreOptions, ExploreReport};
use bulwark_generate::spec;
use bulwark_red::Red;
use bulwark_rules::coverage::untested_rules;
use bulwark_runner::{CallLocator, under_fault};
use itertools::Itertools;
use serde_json::json;

use crate::auditor::Auditor;
use crate::checkpoint::PassResult;
use crate::finding::{AuditFinding, AuditLead, DiscardedClaim};
use crate::pass::AuditPass;

const SEEDS_KEPT: usize = 3;

impl Auditor<'_> {
    pub(super) fn run_reconnaissance(&self) -> Result<PassResult> {
        let (target, mut work) = (&self.runner.target, PassResult::default());
        let (red, scorecard) = Red::attack(self.runner, self.options.seed, self.options.trials)?;
        let named = scorecard.faults.iter().map(|fault| (Some(fault.name.as_str()), &fault.score));
        for (fault, score) in once((None, &scorecard.baseline)).chain(named) {
            let mut by_rules = BTreeMap::<_, Vec<_>>::new();
            for failure in &score.failures {
                by_rules.entry(&failure.rules).or_default().push(failure.seed);
            }
            // Put the trials that break the most rules first, so that the others count as their duplicates.
            for (rules, mut seeds) in by_rules.into_iter().sorted_by_key(|(rules, _)| Reverse(rules.len())) {
                seeds.truncate(SEEDS_KEPT);
                let (rule, faults) = (rules.first().cloned(), vec![json!(fault)]);
                work.leads.push(AuditLead { rule, faults, seeds, ..AuditLead::default() });
            }
            let under = under_fault(fault);
            if score.failed() > 0 {
                work.notes.push(format!("{under}, {} of {} trials fail.", score.failed(), score.trials));
            }
            if let Some(first) = score.unanswered.first() {
                work.notes.push(format!("{under}, {} met a gap: {}.", count(score.gaps, "trial"), first.gap));
            }
        }
        let (mut keyless, mut unbound, mut uncalled) = (Vec::new(), Vec::new(), Vec::new());
        for (index, endpoint) in target.endpoints.iter().enumerate() {
            let name = || format!("`{}`", endpoint.name);
            if endpoint.effect == Effect::Write && endpoint.idempotency_header.is_none() {
                keyless.push(name());
            }
            if !self.runner.definitions().any(|fault| fault.is_bound_to(endpoint)) {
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
        let unfired = scorecard.faults.iter().filter(|fault| fault.score.fired == 0);
        work.notes.extend(unfired.map(|fault| format!("`{}` never fired.", fault.name)));
        work.doubts = scorecard.doubts();
        Ok(work)
    }

    fn describe_search(report: &ExploreReport) -> Vec<String> {
        let mut notes = Vec::new();
        if let Some(swarm) = &report.swarm {
            notes.push(format!("{} of {} failed.", swarm.failed, count(swarm.trials, "trial")));
        }
        if let Some(search) = &report.exhaustive {
            let placements = |most| format!("every placement of up to {}", count(most as u64, "injection"));
            let reach = match search.complete_to {
                Some(most) if most == search.max_faults => placements(most),
                Some(most) => format!("{} only, before a limit", placements(most)),
                None => "not even the clean trials, before a limit".into(),
            };
            let schedules = count(report.schedules, "schedule");
            let seeds = count(search.scenario_seeds.len() as u64, "seed");
            notes.push(format!("{} of {schedules} failed: {reach}, on {seeds}.", search.failed));
        }
        if let Some(gap) = &report.gaps.gap {
            notes.push(format!("{} met a gap: {gap}.", count(report.gaps.gaps, "trial")));
        }
        notes
    }

    /// Runs the swarm or the exhaustive search, and confirms each failure as pass 3 confirms a model's claim.
    pub(super) fn run_search(&self, pass: AuditPass) -> Result<PassResult> {
        let (runner, options, time_used) = (self.runner, self.options, (self.options.start_timer)());
        let is_swarm = pass == AuditPass::Swarm;
        let search = ExploreOptions {
            seed: options.seed,
            swarm_trials: if is_swarm { options.trials * runner.target.by_trial_cost(10, 2) } else { 0 },
            max_faults: if is_swarm { 0 } else { options.max_faults },
            scenarios: runner.target.by_trial_cost(4, 1) as usize,
            max_schedules: options.trials * runner.target.by_trial_cost(100, 5),
            time_used: &*time_used,
        };
        let exploration = bulwark_explore::run(runner, &search)?;
        let (profile, locator) = (self.profile()?, CallLocator::new(&runner.target));
        let mut work = PassResult { notes: Self::describe_search(&exploration), ..PassResult::default() };
        let in_pass = format!("In pass {}", pass.number());
        if let Some(gap) = &exploration.gaps.gap {
            work.doubts.push(format!("{in_pass}, a trial met a gap: {gap}."));
        }
        for found in exploration.findings {
            let fault = found.fault();
            let injections = found.injections.iter().map(|injection| injection.fault.clone()).collect_vec();
            match spec::confirm(runner, &profile, fault.as_ref(), &[found.seed], None)? {
                Ok(confirmed) => work.findings.push(
                    AuditFinding::new(runner, &locator, fault.as_ref(), confirmed, pass)
                        .with_injections(injections),
                ),
                Err(why) => {
                    let claim =
                        format!("\"{}\" breaks under `{}`", found.rules[0], injections.join("`, then `"));
                    work.doubts.push(format!("{in_pass}, a trial failed and then did not repeat: {claim}."));
                    work.discarded.push(DiscardedClaim {
                        claim,
                        reason: why.to_string(),
                        opinions: Vec::new(),
                    });
                }
            }
        }
        Ok(work)
    }
}
