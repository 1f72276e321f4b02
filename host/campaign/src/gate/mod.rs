//! The merge gate: a change beside its base, in pairs of trials that share a task, a seed and a fault.

mod compare;
mod confidence;
mod grading;
mod observation;
mod prompts;
mod report;
mod terms;

use anyhow::Result;
use bulwark_core::choice::Choices;
use bulwark_core::fault::Group;
use bulwark_core::text::count;
use bulwark_core::{SCHEMA, seed};

use self::confidence::Evidence;
pub use self::grading::Grader;
use self::observation::{Observation, Pair};
pub use self::prompts::ChangedFile;
pub use self::report::*;
use self::terms::Shared;
pub use self::terms::Terms;
use crate::Arena;
use crate::arena::Bout;
use crate::event::Event;

pub struct Plan {
    pub base: Revision,
    pub seed: u64,
    /// For each fault. Clean pairs are as many, and at least one for each task.
    pub pairs: u64,
    /// As [`Settings`](crate::Settings) has them, for the faults of either side.
    pub faults: Vec<String>,
    pub groups: Vec<Group>,
    pub has_traffic: bool,
    /// Live calls are allowed.
    pub may_go_live: bool,
    pub changed_files: Vec<ChangedFile>,
    pub trend: Vec<EarlierGate>,
    pub grader: Option<Grader>,
}

/// Seeds that take the tasks in rounds. A seed alone still picks its task, so it replays its trial.
fn seeds(plan: &Plan, fault: Option<&str>, count: u64, tasks: usize) -> Vec<u64> {
    let (purpose, mut uses, mut taken) = (format!("gate {}", fault.unwrap_or_default()), vec![0; tasks], 0);
    let is_due = |seed: &u64| {
        let Some(task) = Choices::new(*seed).task(tasks) else { return true };
        let is_due = uses[task] == taken / tasks;
        if is_due {
            (uses[task], taken) = (uses[task] + 1, taken + 1);
        }
        is_due
    };
    (0..)
        .map(|number| seed::derive(plan.seed, &purpose, number))
        .filter(is_due)
        .take(count as usize)
        .collect()
}

fn pairs(
    base: &Arena,
    change: &Arena,
    terms: &Terms,
    plan: &Plan,
    shared: Option<&Shared>,
) -> Result<Vec<Pair>> {
    let (fault, tasks) = (shared.map(|shared| shared.base.fault.name.as_str()), change.target.tasks.len());
    let trials = if shared.is_some() { plan.pairs } else { plan.pairs.max(tasks as u64) };
    change.emit(Event::Batch { purpose: "gate", fault, trials });
    let seeds = seeds(plan, fault, trials, tasks);
    let graded = &seeds[..plan
        .grader
        .as_ref()
        .filter(|_| shared.is_none())
        .map_or(0, |grader| grader.pairs.min(seeds.len()))];
    let observe = |is_change: bool, seed| -> Result<Observation> {
        let arena = if is_change { change } else { base };
        let attack = shared.map(|shared| if is_change { &shared.change } else { &shared.base });
        let (trace, verdict) = arena.trial(Bout { build: &arena.original, attack }, seed)?;
        if is_change {
            arena.announce(seed, &trace, &verdict);
        }
        let exhibit = graded.contains(&seed).then(|| grading::exhibit(&arena.target, &trace)).flatten();
        Ok(Observation { exhibit, ..Observation::of(&arena.target, terms.common_rules, &trace, &verdict) })
    };
    change.in_parallel(&seeds, |&seed| {
        // Back to back, and either first, so that neither a warm cache nor the machine's load favours a side.
        let change_leads = seed % 2 == 0;
        let (first, second) = (observe(change_leads, seed)?, observe(!change_leads, seed)?);
        let (change, base) = if change_leads { (first, second) } else { (second, first) };
        Ok(Pair { trial: Example { fault: fault.map(Into::into), seed }, base, change })
    })
}

/// What makes the verdict a warning at best, apart from the measures.
fn doubts(evidence: &Evidence, new_errors: &[NewError]) -> Vec<String> {
    let errors = |kind| new_errors.iter().filter(|error| error.kind == kind).count() as u64;
    let (regressions, gaps, pairs) = (errors(ErrorKind::Regression), errors(ErrorKind::Gap), evidence.pairs);
    let clean = || pairs.iter().filter(|pair| pair.is_clean());
    let all = [
        (regressions > 0, format!("The change has {} that the base never has.", count(regressions, "error"))),
        (gaps > 0, format!("The change meets {} in the backend that the base does not.", count(gaps, "gap"))),
        (
            evidence.touches_model && !evidence.is_live,
            "The change touches prompts or model calls, and no live model ran.".into(),
        ),
        (
            2 * pairs.iter().filter(|pair| pair.has_gap()).count() > pairs.len(),
            "Most pairs met a gap in the backend, so little was compared.".into(),
        ),
        (
            2 * clean().filter(|pair| pair.base.crashed).count() > clean().count(),
            "The base crashes in most clean trials, so little can be worse than it.".into(),
        ),
        (
            2 * clean().filter(|pair| pair.base.broke && !pair.base.crashed).count() > clean().count(),
            "The base breaks a rule in most clean trials, so little can be worse than it. If a rule needs a value that is scrubbed from traffic, use `--keep`.".into(),
        ),
    ];
    all.into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, doubt)| doubt)
        .chain(evidence.terms.edits.clone())
        .collect()
}

/// Both arenas have targets that `terms` was imposed on.
pub fn run(base: &Arena, change: &Arena, mut terms: Terms, plan: Plan) -> Result<GateReport> {
    let shared = terms.faults(base, change, &plan)?;
    let mut all = Vec::new();
    for shared in std::iter::once(None).chain(shared.iter().map(Some)) {
        all.extend(pairs(base, change, &terms, &plan, shared)?);
    }
    let grading = plan.grader.as_ref().map(|grader| grader.grade(change, &mut all));
    let (measures, new_errors) = (compare::measures(&all), compare::new_errors(&all));
    let model_changes = prompts::model_changes(&plan.changed_files, &all);
    let evidence = Evidence {
        target: &change.target,
        terms: &terms,
        pairs: &all,
        has_traffic: plan.has_traffic,
        grading: grading.as_ref(),
        touches_model: !model_changes.is_empty(),
        is_live: plan.may_go_live && base.target.has_live_model() && change.target.has_live_model(),
    };
    let said = |finding| measures.iter().filter(move |row| row.finding == finding).map(Measured::says);
    let mut reasons: Vec<_> =
        said(Finding::Blocks).chain(said(Finding::Warns)).chain(doubts(&evidence, &new_errors)).collect();
    let verdict = match said(Finding::Blocks).next() {
        Some(_) => Decision::Blocked,
        None if reasons.is_empty() => Decision::Approved,
        None => Decision::Warning,
    };
    reasons.extend((verdict == Decision::Approved).then(|| "No measure is worse by more than noise.".into()));
    let ((confidence, untested), compared) = (evidence.assess(), all.iter().filter(|pair| !pair.has_gap()));
    let (passed, compared) = (compared.clone().filter(|pair| !pair.change.broke).count(), compared.count());
    Ok(GateReport {
        schema: SCHEMA,
        target: change.target.name.clone(),
        base: plan.base,
        seed: plan.seed,
        verdict,
        reasons,
        tasks: change.target.tasks.len() as u64,
        pairs: all.len() as u64,
        compared: compared as u64,
        pass_rate: (compared > 0).then(|| passed as f64 / compared as f64),
        measures,
        new_errors,
        model_changes,
        confidence,
        grading,
        trend: plan.trend,
        untested,
    })
}
