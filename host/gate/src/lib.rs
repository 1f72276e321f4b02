//! The merge gate: compares a change with its base, in pairs of trials that share a task, a seed and a fault.

mod alignment;
mod base_services;
mod compare;
mod confidence;
mod grading;
mod leads;
mod model_changes;
mod observation;
mod pairs;
mod report;

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_common::text::count;
use bulwark_core::conclusion::Conclusion;
use bulwark_core::fault::Group;
use bulwark_runner::Runner;

pub use self::alignment::Alignment;
use self::confidence::GateEvidence;
pub use self::grading::Grader;
pub use self::model_changes::ChangedFile;
use self::observation::{Observation, TrialPair};
use self::pairs::PairRunner;
pub use self::report::*;

pub struct GateOptions {
    pub base: Revision,
    pub seed: u64,
    /// The pairs to run for each fault. As many clean pairs run, and at least one for each task.
    pub pairs: u64,
    /// The faults to run, by name and below by group. They select among the faults of both sides.
    pub faults: Vec<String>,
    pub groups: Vec<Group>,
    pub has_traffic: bool,
    /// A warning that names the lines of the traffic file that hold no task.
    pub skipped_traffic_warning: Option<String>,
    /// Whether calls to a live model are allowed.
    pub allow_live_calls: bool,
    pub changed_files: Vec<ChangedFile>,
    pub trend: Vec<EarlierGate>,
    pub grader: Option<Grader>,
}

/// Lists the reasons why the gate cannot conclude that the change is no worse.
fn doubts(alignment: &Alignment, pairs: &[TrialPair], new_errors: &[NewError]) -> Vec<String> {
    let mut doubts = alignment.doubts.clone();
    let (clean, faulted) = pairs.split_at(pairs.partition_point(TrialPair::is_clean));
    if let Some(gap) = new_errors.iter().find(|error| error.kind == NewErrorKind::Gap) {
        doubts.push(format!(
            "The change meets a gap in the backend that the base does not: {}. Declare its endpoint, or record it.",
            gap.error
        ));
    }
    let mostly_gaps = [(pairs, "pairs"), (clean, "clean pairs")].into_iter().find_map(|(pairs, what)| {
        let compared = pairs.iter().filter(|pair| pair.is_compared()).count();
        (2 * compared < pairs.len()).then(|| {
            format!(
                "Only {compared} of {} {what} were compared, since the others met a gap in the backend.",
                pairs.len()
            )
        })
    });
    doubts.extend(mostly_gaps);
    if clean.iter().all(|pair| pair.base.crashed && pair.base.gap.is_none() && !pair.base.goal_met) {
        let how = clean.iter().flat_map(|pair| pair.base.errors.last()).next().map_or("", |(_, shown)| shown);
        doubts.push(format!(
            "The base does not run in any clean trial, so there is nothing to compare with. If it needs building, give [agent] a `build` command. {how}"
        ));
    }
    if !faulted.is_empty() && !faulted.iter().any(|pair| pair.base.fired || pair.change.fired) {
        doubts.push("No fault ever fired, so the change was not attacked.".into());
    }
    doubts
}

/// Lists the warnings that do not come from a measure. Any one of them prevents approval.
fn warnings(evidence: &GateEvidence, new_errors: &[NewError]) -> Vec<String> {
    let regressions = new_errors.iter().filter(|error| error.kind == NewErrorKind::Regression).count() as u64;
    let clean = || evidence.pairs.iter().filter(|pair| pair.is_clean());
    let is_mostly =
        |is: fn(&Observation) -> bool| 2 * clean().filter(|pair| is(&pair.base)).count() > clean().count();
    let one_sided =
        evidence.pairs.iter().filter(|pair| pair.change.gap.is_some() && pair.base.gap.is_none()).count()
            as u64;
    let drops = |has: &Observation, lacks: &Observation| {
        has.passed() && !has.unjudged_writes.is_subset(&lacks.unjudged_writes)
    };
    let compared = || clean().filter(|pair| !pair.has_gap());
    let dropped = compared().filter(|pair| drops(&pair.base, &pair.change)).count() as u64;
    let all = [
        (
            dropped > compared().filter(|pair| drops(&pair.change, &pair.base)).count() as u64,
            format!(
                "In {}, the change leaves out a write that the base makes, and no goal says whether the task needs it.",
                count(dropped, "clean pair")
            ),
        ),
        (regressions > 0, format!("The change has {} that the base never has under the same fault.", count(regressions, "error"))),
        (one_sided > 0, format!("In {}, only the change meets a gap in the backend.", count(one_sided, "pair"))),
        (
            evidence.touches_model && !evidence.is_live,
            "The change touches prompts or model calls, and no live model ran.".into(),
        ),
        (is_mostly(|base| base.crashed), "The base crashes in most clean trials, so little can be worse than it.".into()),
        (
            is_mostly(|base| !base.passed() && !base.crashed && base.gap.is_none()),
            "The base fails most clean trials, so little can be worse than it. If a rule needs a value that is scrubbed from traffic, use `--keep`.".into(),
        ),
    ];
    all.into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, warning)| warning)
        .chain(evidence.alignment.edits.clone())
        .collect()
}

/// Runs the gate. The two runners' targets must already have been aligned, which is what gives `terms`.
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
        rows.chain(leads.iter().filter(|lead| lead.finding == finding).map(GateLead::says))
            .collect::<Vec<_>>()
    };
    let conclusion = Conclusion::of(reasons_for(GateFinding::Blocks), doubts(&alignment, &all, &new_errors));
    let mut reasons =
        [conclusion.reasons.clone(), reasons_for(GateFinding::Warns), warnings(&evidence, &new_errors)]
            .concat();
    reasons.extend(options.skipped_traffic_warning.clone());
    let verdict = match () {
        () if conclusion.failed() => GateDecision::Blocked,
        () if !conclusion.held() => GateDecision::Inconclusive,
        () if reasons.is_empty() => GateDecision::Approved,
        () => GateDecision::Warning,
    };
    if verdict == GateDecision::Approved {
        reasons.push("No measure is worse by more than noise.".into());
    }
    let (confidence, untested) = evidence.assess();
    let compared: Vec<_> = all.iter().filter(|pair| pair.is_compared()).map(|pair| &pair.change).collect();
    let share = |has: fn(&Observation) -> bool| {
        (!compared.is_empty())
            .then(|| compared.iter().filter(|side| has(side)).count() as f64 / compared.len() as f64)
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
