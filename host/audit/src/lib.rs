//! The audit: six passes, two of which use a model. Only a failing trial makes a finding.

mod analysts;
mod checkpoint;
mod confirmation;
mod context;
mod finding;
mod report;
mod review;
mod searches;

use anyhow::Result;
use bulwark_common::seed::Digest;
use bulwark_llm::ModelClient;
use bulwark_runner::Runner;
use bulwark_runner::diagnosis::Profile;
use serde_json::json;

use self::checkpoint::PassResult;
pub use self::checkpoint::{AuditPass, AuditProgress, AuditedTarget, CheckpointStore, PassStatus};
pub use self::context::AuditContext;
pub use self::finding::{AnalystOpinion, AuditFinding, AuditSeverity, DiscardedClaim};
pub use self::report::{AuditReport, PassReport, ReportedFinding};

/// Returns the share of its time budget that a search has used.
pub type TimeUsed = Box<dyn Fn() -> f64 + Sync>;

pub struct AuditOptions<'a> {
    pub seed: u64,
    /// The trials for each fault and each claim. The searches' budgets are multiples of it.
    pub trials: u64,
    pub max_faults: usize,
    pub passes: &'a [AuditPass],
    /// Whether to run passes again even if they are already done.
    pub fresh: bool,
    pub context: &'a AuditContext,
    /// The packs that `--pack` named, saved so that later commands can load the same target.
    pub packs: Vec<std::path::PathBuf>,
    pub analyst: Option<&'a ModelClient>,
    pub reviewer: Option<&'a ModelClient>,
    pub start_timer: &'a dyn Fn() -> TimeUsed,
}

impl AuditOptions<'_> {
    fn lacks_a_model_for(&self, pass: AuditPass) -> bool {
        matches!(
            (pass, self.analyst, self.reviewer),
            (AuditPass::Analysts, None, _) | (AuditPass::Review, _, None)
        )
    }
}

struct Auditor<'a> {
    runner: &'a Runner,
    options: &'a AuditOptions<'a>,
    progress: AuditProgress,
}

/// Hashes everything that the passes' results depend on: the options, the faults and the target.
fn options_digest(runner: &Runner, plan: &AuditOptions) -> Digest {
    let faults: Vec<_> = runner.faults.iter().map(|fault| &fault.definition.name).collect();
    let options = (env!("CARGO_PKG_VERSION"), plan.seed, plan.trials, plan.max_faults, &plan.context.text);
    Digest::of(json!([options, faults, runner.fingerprint()]).to_string())
}

impl Auditor<'_> {
    fn profile(&self) -> Result<Profile> {
        Ok(Profile::from_trace(&self.runner.target, &self.runner.clean_trace(self.options.seed)?))
    }

    fn run_pass(&self, pass: AuditPass) -> Result<PassResult> {
        match (pass, self.options.analyst, self.options.reviewer) {
            (AuditPass::Reconnaissance, ..) => self.run_reconnaissance(),
            (AuditPass::Analysts, Some(client), _) => self.run_analysts(client),
            (AuditPass::Gate, ..) => self.confirm_leads(),
            (AuditPass::Swarm | AuditPass::Exhaustive, ..) => self.run_search(pass),
            (AuditPass::Review, _, Some(client)) => Ok(self.review(client)),
            (AuditPass::Analysts | AuditPass::Review, ..) => Ok(PassResult {
                status: PassStatus::Skipped,
                notes: vec!["It needs a model, and this run has none.".into()],
                ..PassResult::default()
            }),
        }
    }
}

/// Runs the requested passes that are not done yet, and pass 1 if they need it.
pub fn run(
    runner: &Runner,
    plan: &AuditOptions,
    store: &dyn CheckpointStore,
    on_pass: &dyn Fn(AuditPass),
) -> Result<AuditReport> {
    let mut progress =
        AuditProgress::load(store, Some(options_digest(runner, plan)), &|what| runner.emit_recovered(what));
    if !runner.fingerprint().is_known() {
        progress.forget(|_| true);
    }
    progress.audited_target =
        Some(AuditedTarget { fingerprint: runner.fingerprint(), packs: plan.packs.clone() });
    let mut audit = Auditor { runner, options: plan, progress };
    if plan.fresh {
        audit.progress.forget(|pass| plan.passes.contains(&pass) && !plan.lacks_a_model_for(pass));
    }
    let needs_reconnaissance =
        plan.passes.iter().any(|pass| matches!(pass, AuditPass::Analysts | AuditPass::Gate));
    for pass in AuditPass::ALL {
        let is_done = audit
            .progress
            .result(pass)
            .is_some_and(|work| work.status == PassStatus::Done || plan.lacks_a_model_for(pass));
        if is_done
            || !(plan.passes.contains(&pass) || (pass == AuditPass::Reconnaissance && needs_reconnaissance))
        {
            continue;
        }
        on_pass(pass);
        let work = audit.run_pass(pass)?;
        if let Err(error) = audit.progress.record(store, pass, work) {
            runner.emit_recovered(&format!(
                "the checkpoint of pass {} cannot be written, so the audit goes on without it: {error}",
                pass.number()
            ));
        }
    }
    Ok(AuditReport::new(&runner.target.name, &audit.progress, plan.context, false))
}
