//! Audits an agent.

use anyhow::Result;
use bulwark_common::seed::Digest;
use bulwark_llm::ModelClient;
use bulwark_runner::Runner;
use itertools::Itertools;
use serde_json::json;

use crate::auditor::{AuditOptions, Auditor};
use crate::checkpoint::{AuditProgress, AuditedTarget, CheckpointStore, PassResult};
use crate::pass::{AGENT_PASSES, AuditPass};
use crate::report::AuditReport;
use crate::subject::{AuditSubject, run_passes};

/// Hashes everything that the passes' results depend on: the options, the faults and the target.
fn options_digest(runner: &Runner, options: &AuditOptions) -> Digest {
    let faults = runner.definitions().map(|fault| &fault.name).collect_vec();
    let AuditOptions { seed, trials, max_faults, context, .. } = options;
    let settings = (env!("CARGO_PKG_VERSION"), seed, trials, max_faults, &context.text);
    Digest::of(json!([settings, faults, runner.fingerprint()]).to_string())
}

struct AuditedAgent<'a> {
    runner: &'a Runner,
    options: &'a AuditOptions<'a>,
}

impl AuditedAgent<'_> {
    fn client(&self, pass: AuditPass) -> Option<&ModelClient> {
        match pass {
            AuditPass::Analysts => self.options.analyst,
            AuditPass::Review => self.options.reviewer,
            _ => None,
        }
    }
}

impl AuditSubject for AuditedAgent<'_> {
    fn has_model(&self, pass: AuditPass) -> bool {
        self.client(pass).is_some()
    }

    fn run_pass(&self, pass: AuditPass, progress: &AuditProgress) -> Result<PassResult> {
        let auditor = Auditor { runner: self.runner, options: self.options, progress };
        let client = || self.client(pass).expect("a pass that needs a model is skipped without one");
        match pass {
            AuditPass::Reconnaissance => auditor.run_reconnaissance(),
            AuditPass::Analysts => auditor.run_analysts(client()),
            AuditPass::Gate => auditor.confirm_leads(),
            AuditPass::Swarm | AuditPass::Exhaustive => auditor.run_search(pass),
            AuditPass::Review => Ok(auditor.review(client())),
        }
    }

    fn warn(&self, text: &str) {
        self.runner.emit_recovered(text);
    }
}

/// Runs the chosen passes that are not done yet, and reports on all that are.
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
    run_passes(&AuditedAgent { runner, options }, &mut progress, options.choice, store, on_pass)?;
    Ok(AuditReport::new(&runner.target.name, &AGENT_PASSES, &progress, options.context, false))
}
