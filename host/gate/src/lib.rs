//! The merge gate: compares a change with its base, in pairs of trials that share a task, a seed and a fault.

mod compare;
mod confidence;
mod grading;
mod leads;
mod observation;
mod pairs;
mod prompts;
mod report;
mod terms;
mod world;

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_common::text::count;
use bulwark_core::conclusion::Conclusion;
use bulwark_core::fault::Group;
use bulwark_runner::Arena;

use self::confidence::Evidence;
pub use self::grading::Grader;
use self::observation::{Observation, Pair};
use self::pairs::Sides;
pub use self::prompts::ChangedFile;
pub use self::report::*;
pub use self::terms::Terms;

pub struct Plan {
    pub base: Revision,
    pub seed: u64,
    /// The pairs to run for each fault. As many clean pairs run, and at least one for each task.
    pub pairs: u64,
    /// The faults to run, by name and below by group. They select among the faults of both sides.
    pub faults: Vec<String>,
    pub groups: Vec<Group>,
    pub has_traffic: bool,
    /// A warning that names the lines of the traffic file that hold no task.
    pub left_out: Option<String>,
    /// Whether calls to a live model are allowed.
    pub may_go_live: bool,
    pub changed_files: Vec<ChangedFile>,
    pub trend: Vec<EarlierGate>,
    pub grader: Option<Grader>,
}

/// Lists the reasons why the gate cannot conclude that the change is no worse.
fn doubts(terms: &Terms, pairs: &[Pair], new_errors: &[NewError]) -> Vec<String> {
    let mut doubts = terms.doubts.clone();
    let (clean, faulted) = pairs.split_at(pairs.partition_point(Pair::is_clean));
    if let Some(gap) = new_errors.iter().find(|error| error.kind == ErrorKind::Gap) {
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
fn warnings(evidence: &Evidence, new_errors: &[NewError]) -> Vec<String> {
    let regressions = new_errors.iter().filter(|error| error.kind == ErrorKind::Regression).count() as u64;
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
        .chain(evidence.terms.edits.clone())
        .collect()
}

/// Runs the gate. The two runners' targets must already have been aligned, which is what gives `terms`.
pub fn run(base: &Arena, change: &Arena, mut terms: Terms, plan: Plan) -> Result<GateReport> {
    let faults = terms.faults(base, change, &plan)?;
    let sides = Sides { base, change, plan: &plan, faults: &faults, common_rules: terms.common_rules };
    let mut all = sides.first_round()?;
    let grading = plan.grader.as_ref().map(|grader| grader.grade(change, &mut all));
    let (measures, new_errors) = (compare::measures(&all), compare::new_errors(&all));
    let (mut leads, mut drawn) = (Vec::new(), 0);
    if measures.iter().all(|row| row.finding != Finding::Blocks) {
        let retry: leads::Retry = &mut |fault, cells| sides.again(fault, cells, &mut drawn);
        leads = leads::follow(&change.target, terms.common_rules, &all, retry)?;
    }
    let model_changes = prompts::model_changes(&change.target, &plan.changed_files, &all);
    let evidence = Evidence {
        target: &change.target,
        terms: &terms,
        pairs: &all,
        has_traffic: plan.has_traffic,
        grading: grading.as_ref(),
        touches_model: !model_changes.is_empty(),
        is_live: plan.may_go_live && base.target.has_live_model() && change.target.has_live_model(),
    };
    let said = |finding| {
        let rows = measures.iter().filter(|row| row.finding == finding).map(Measured::says);
        rows.chain(leads.iter().filter(|lead| lead.finding == finding).map(Lead::says)).collect::<Vec<_>>()
    };
    let conclusion = Conclusion::of(said(Finding::Blocks), doubts(&terms, &all, &new_errors));
    let mut reasons =
        [conclusion.reasons.clone(), said(Finding::Warns), warnings(&evidence, &new_errors)].concat();
    reasons.extend(plan.left_out.clone());
    let verdict = match () {
        () if conclusion.failed() => Decision::Blocked,
        () if !conclusion.held() => Decision::Inconclusive,
        () if reasons.is_empty() => Decision::Approved,
        () => Decision::Warning,
    };
    if verdict == Decision::Approved {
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
        base: plan.base,
        seed: plan.seed,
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
        trend: plan.trend,
        untested,
    })
}
