//! Runs the passes that are due, and saves the result of each.

use anyhow::Result;
use bulwark_common::seed::Digest;
use bulwark_runner::Runner;
use itertools::Itertools;
use serde_json::json;

use crate::auditor::{AuditOptions, Auditor};
use crate::checkpoint::{AuditProgress, AuditedTarget, CheckpointStore, PassResult};
use crate::pass::{AuditPass, PassStatus};
use crate::report::AuditReport;

/// Hashes everything that the passes' results depend on: the options, the faults and the target.
fn options_digest(runner: &Runner, options: &AuditOptions) -> Digest {
    let faults = runner.definitions().map(|fault| &fault.name).collect_vec();
    let AuditOptions { seed, trials, max_faults, context, .. } = options;
    let settings = (env!("CARGO_PKG_VERSION"), seed, trials, max_faults, &context.text);
    Digest::of(json!([settings, faults, runner.fingerprint()]).to_string())
}

impl Auditor<'_> {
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
    options: &AuditOptions,
    store: &dyn CheckpointStore,
    on_pass: &dyn Fn(AuditPass),
) -> Result<AuditReport> {
    let (digest, fingerprint) = (options_digest(runner, options), runner.fingerprint());
    let mut progress = AuditProgress::load(store, Some(digest), &|what| runner.emit_recovered(what));
    if !fingerprint.is_known() {
        progress.forget(|_| true);
    }
    progress.audited_target = Some(AuditedTarget { fingerprint, packs: options.packs.clone() });
    let mut audit = Auditor { runner, options, progress };
    if options.fresh {
        audit.progress.forget(|pass| options.passes.contains(&pass) && !options.lacks_a_model_for(pass));
    }
    let is_asked = |pass| options.passes.contains(&pass);
    let needs_leads = is_asked(AuditPass::Analysts) || is_asked(AuditPass::Gate);
    for pass in AuditPass::ALL {
        let is_wanted = is_asked(pass) || (pass == AuditPass::Reconnaissance && needs_leads);
        let is_done = |work: &PassResult| work.status == PassStatus::Done || options.lacks_a_model_for(pass);
        if !is_wanted || audit.progress.result(pass).is_some_and(is_done) {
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
    Ok(AuditReport::new(&runner.target.name, &audit.progress, options.context, false))
}
