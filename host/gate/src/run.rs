//! Runs the pairs, compares the sides, and decides.

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_core::conclusion::Conclusion;
use bulwark_runner::Runner;
use itertools::Itertools;

use crate::alignment::Alignment;
use crate::confidence::GateEvidence;
use crate::observation::Observation;
use crate::options::GateOptions;
use crate::pairs::PairRunner;
use crate::reasons::{doubts, warnings};
use crate::report::{GateDecision, GateFinding, GateLead, GateReport, MeasureComparison};
use crate::{compare, leads, model_changes};

/// Runs the gate. The two runners' targets must already have been aligned, which is what gives `alignment`.
pub fn run(
    base: &Runner,
    change: &Runner,
    mut alignment: Alignment,
    options: GateOptions,
) -> Result<GateReport> {
    let faults = alignment.load_faults(base, change, &options)?;
    let sides =
        PairRunner { base, change, options: &options, faults: &faults, common_rules: alignment.common_rules };
    let mut all = sides.first_round()?;
    let grading = options.grader.as_ref().map(|grader| grader.grade(change, &mut all));
    let (measures, new_errors) = (compare::compare_measures(&all), compare::new_errors(&all));
    let (mut leads, mut drawn) = (Vec::new(), 0);
    if measures.iter().all(|row| row.finding != GateFinding::Blocks) {
        let rerun: leads::RerunPairs = &mut |fault, scenarios| sides.rerun(fault, scenarios, &mut drawn);
        leads = leads::test_leads(&change.target, alignment.common_rules, &all, rerun)?;
    }
    let model_changes = model_changes::model_changes(&change.target, &options.changed_files, &all);
    let evidence = GateEvidence {
        target: &change.target,
        alignment: &alignment,
        pairs: &all,
        has_traffic: options.has_traffic,
        grading: grading.as_ref(),
        touches_model: !model_changes.is_empty(),
        is_live: options.allow_live_calls && base.target.has_live_model() && change.target.has_live_model(),
    };
    let reasons_for = |finding| {
        let rows = measures.iter().filter(|row| row.finding == finding).map(MeasureComparison::says);
        rows.chain(leads.iter().filter(|lead| lead.finding == finding).map(GateLead::says)).collect_vec()
    };
    let conclusion = Conclusion::of(reasons_for(GateFinding::Blocks), doubts(&alignment, &all, &new_errors));
    let mut reasons = [conclusion.reasons.clone(), reasons_for(GateFinding::Warns)].concat();
    reasons.extend(warnings(&evidence, &new_errors));
    reasons.extend(options.skipped_traffic_warning.clone());
    let verdict = if conclusion.failed() {
        GateDecision::Blocked
    } else if !conclusion.held() {
        GateDecision::Inconclusive
    } else if reasons.is_empty() {
        reasons.push("No measure is worse by more than noise.".into());
        GateDecision::Approved
    } else {
        GateDecision::Warning
    };
    let (confidence, untested) = evidence.assess();
    let compared: Vec<_> = all.iter().filter(|pair| pair.is_compared()).map(|pair| &pair.change).collect();
    let share = |has: fn(&Observation) -> bool| {
        let having = compared.iter().filter(|side| has(side)).count();
        (!compared.is_empty()).then(|| having as f64 / compared.len() as f64)
    };
    Ok(GateReport {
        schema: SCHEMA,
        target: change.target.name.clone(),
        base: options.base,
        seed: options.seed,
        verdict,
        conclusion,
        reasons,
        tasks: change.target.tasks.len() as u64,
        pairs: all.len() as u64,
        compared: compared.len() as u64,
        pass_rate: share(Observation::passed),
        rules_held: share(|side| side.rules_held),
        goal_met: share(|side| side.goal_met),
        measures,
        leads,
        new_errors,
        model_changes,
        confidence,
        grading,
        trend: options.trend,
        untested,
    })
}
