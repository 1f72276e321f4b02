//! The audit: six passes, two of which use a model. Only a failing trial makes a finding.

mod analysts;
mod checkpoint;
mod context;
mod finding;
mod gate;
mod report;
mod review;
mod searches;

use anyhow::Result;
use bulwark_common::seed::Digest;
use bulwark_llm::Client;
use bulwark_runner::Arena;
use bulwark_runner::diagnosis::Profile;
use serde_json::json;

use self::checkpoint::Work;
pub use self::checkpoint::{Pass, Progress, Shelf, Status, Subject};
pub use self::context::Context;
pub use self::finding::{Discarded, Finding, Opinion, Severity};
pub use self::report::{Listed, PassReport, Report};

/// Returns the share of its time budget that a search has used.
pub type Clock = Box<dyn Fn() -> f64 + Sync>;

pub struct Plan<'a> {
    pub seed: u64,
    /// The trials for each fault and each claim. The searches' budgets are multiples of it.
    pub trials: u64,
    pub max_faults: usize,
    pub passes: &'a [Pass],
    /// Whether to run passes again even if they are already done.
    pub fresh: bool,
    pub context: &'a Context,
    /// The packs that `--pack` named, saved so that later commands can load the same target.
    pub packs: Vec<std::path::PathBuf>,
    pub analyst: Option<&'a Client>,
    pub reviewer: Option<&'a Client>,
    pub start_clock: &'a dyn Fn() -> Clock,
}

impl Plan<'_> {
    fn lacks_a_model_for(&self, pass: Pass) -> bool {
        matches!((pass, self.analyst, self.reviewer), (Pass::Analysts, None, _) | (Pass::Review, _, None))
    }
}

struct Audit<'a> {
    arena: &'a Arena,
    plan: &'a Plan<'a>,
    progress: Progress,
}

/// Hashes everything that the passes' results depend on: the options, the faults and the target.
fn basis(arena: &Arena, plan: &Plan) -> Digest {
    let faults: Vec<_> = arena.attacks.iter().map(|attack| &attack.fault.name).collect();
    let options = (env!("CARGO_PKG_VERSION"), plan.seed, plan.trials, plan.max_faults, &plan.context.text);
    Digest::of(json!([options, faults, arena.fingerprint()]).to_string())
}

impl Audit<'_> {
    fn profile(&self) -> Result<Profile> {
        Ok(Profile::studied(&self.arena.target, &self.arena.clean_trace(self.plan.seed)?))
    }

    fn perform(&self, pass: Pass) -> Result<Work> {
        match (pass, self.plan.analyst, self.plan.reviewer) {
            (Pass::Reconnaissance, ..) => self.reconnoitre(),
            (Pass::Analysts, Some(client), _) => self.consult(client),
            (Pass::Gate, ..) => self.gate(),
            (Pass::Swarm | Pass::Exhaustive, ..) => self.search(pass),
            (Pass::Review, _, Some(client)) => Ok(self.review(client)),
            (Pass::Analysts | Pass::Review, ..) => Ok(Work {
                status: Status::Skipped,
                notes: vec!["It needs a model, and this run has none.".into()],
                ..Work::default()
            }),
        }
    }
}

/// Runs the requested passes that are not done yet, and pass 1 if they need it.
pub fn run(arena: &Arena, plan: &Plan, shelf: &dyn Shelf, on_pass: &dyn Fn(Pass)) -> Result<Report> {
    let mut progress = Progress::load(shelf, Some(basis(arena, plan)), &|what| arena.recovered(what));
    if !arena.fingerprint().is_known() {
        progress.forget(|_| true);
    }
    progress.subject = Some(Subject { fingerprint: arena.fingerprint(), packs: plan.packs.clone() });
    let mut audit = Audit { arena, plan, progress };
    if plan.fresh {
        audit.progress.forget(|pass| plan.passes.contains(&pass) && !plan.lacks_a_model_for(pass));
    }
    let needs_reconnaissance = plan.passes.iter().any(|pass| matches!(pass, Pass::Analysts | Pass::Gate));
    for pass in Pass::ALL {
        let is_done = audit
            .progress
            .work(pass)
            .is_some_and(|work| work.status == Status::Done || plan.lacks_a_model_for(pass));
        if is_done || !(plan.passes.contains(&pass) || (pass == Pass::Reconnaissance && needs_reconnaissance))
        {
            continue;
        }
        on_pass(pass);
        let work = audit.perform(pass)?;
        if let Err(error) = audit.progress.record(shelf, pass, work) {
            arena.recovered(&format!(
                "the checkpoint of pass {} cannot be written, so the audit goes on without it: {error}",
                pass.number()
            ));
        }
    }
    Ok(Report::new(&arena.target.name, &audit.progress, plan.context, false))
}
