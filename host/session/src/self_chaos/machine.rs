//! Failures of the machine: workers, checkpoints, the disk and the trace collector.

use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bulwark_audit::{AuditContext, AuditOptions, AuditPass, PassChoice};
use bulwark_fix::FixResult;
use bulwark_fix::blue::PlaybookFixer;
use bulwark_publish::collector::Collector;
use bulwark_report::self_chaos::SelfChaosOutcome;
use bulwark_store::{AUDITS, Headline, RunId, Store, run_files};
use serde_json::{Value, json};

use super::harness::{Harness, TRIALS, invariants};
use crate::progress::TraceExporter;

impl Harness {
    fn store(&self, name: &str) -> Result<Store> {
        Ok(Store::create(&self.scratch.path().join(name))?)
    }

    fn audit(&self, store: &Store) -> Result<Value> {
        let options = AuditOptions {
            packs: Vec::new(),
            seed: self.session.options.seed,
            trials: TRIALS,
            max_faults: 1,
            choice: PassChoice { passes: &AuditPass::ALL, fresh: false },
            context: &AuditContext::default(),
            analyst: None,
            reviewer: None,
            start_timer: &|| Box::new(|| 0.0),
        };
        let runner = &self.session.runner;
        let folder = store.target_folder(AUDITS, &runner.target.name);
        Ok(json!(bulwark_audit::run(runner, &options, &folder, &|_| {})?))
    }

    /// Runs the loop and saves it. Returns the run's folder, and the result as that holds it.
    fn fix_and_save(&self, store: &Store) -> Result<(PathBuf, Value)> {
        let result = invariants(&self.fix(&mut PlaybookFixer::default())?);
        let files = [(run_files::RESULT.into(), result.to_string())];
        let record = self.session.record(RunId::new("fix"), &self.session.runner.original_stack)?;
        let path = self.session.save_silently(store, &record, files.into(), &Headline::new("proven"))?;
        let saved = serde_json::from_slice(&std::fs::read(path.join(run_files::RESULT))?)?;
        Ok((path, saved))
    }
}

/// Starts a collector on loopback that hangs up on every caller. The flag says whether one has called.
fn dead_collector() -> Result<(Collector, Arc<AtomicBool>)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let collector = Collector::local(format!("http://{}/v1/traces", listener.local_addr()?).parse()?);
    let was_called = Arc::new(AtomicBool::new(false));
    let calls = was_called.clone();
    std::thread::spawn(move || listener.incoming().for_each(|_| calls.store(true, Relaxed)));
    Ok((collector, was_called))
}

pub(super) fn scenarios(harness: &mut Harness, playbook: &FixResult) -> Result<Vec<SelfChaosOutcome>> {
    let (control, store) = (invariants(playbook), harness.store("audit")?);
    let checkpoint_in = |store: &Store| {
        store.target_folder(AUDITS, &playbook.before.target).path().join(AuditPass::Reconnaissance.file())
    };
    let (audited, checkpoint) = (harness.audit(&store)?, checkpoint_in(&store));
    let mut scenarios = vec![
        harness.scenario("A worker panics", &control, || {
            harness.probe.is_armed.store(true, Relaxed);
            let result = harness.fix(&mut PlaybookFixer::default())?;
            Ok((!harness.probe.is_armed.swap(false, Relaxed), invariants(&result)))
        }),
        harness.scenario("A checkpoint is corrupt", &audited, || {
            // It is still valid JSON, so only its digest can tell.
            let intact = std::fs::read_to_string(&checkpoint)?;
            let corrupt = intact.replace("trials fail", "trials pass");
            std::fs::write(&checkpoint, &corrupt)?;
            Ok((corrupt != intact, harness.audit(&store)?))
        }),
        harness.scenario("A checkpoint is missing", &audited, || {
            Ok((std::fs::remove_file(&checkpoint).is_ok(), harness.audit(&store)?))
        }),
        harness.scenario("The disk is full for checkpoints", &audited, || {
            let full = harness.store("full")?.with_full_disk();
            let result = harness.audit(&full)?;
            Ok((!checkpoint_in(&full).exists(), result))
        }),
        harness.scenario("The disk is full for the run", &control, || {
            let (path, saved) = harness.fix_and_save(&harness.store("full")?.with_full_disk())?;
            let rescue = path.ancestors().nth(2).filter(|_| !path.starts_with(harness.scratch.path()));
            rescue.map_or(Ok(()), std::fs::remove_dir_all)?;
            Ok((rescue.is_some(), saved))
        }),
    ];
    let (collector, was_called) = dead_collector()?;
    harness.session.progress.exporter = TraceExporter::new(vec![Ok(collector)]);
    scenarios.push(harness.scenario("The trace collector is down", &control, || {
        let (_, saved) = harness.fix_and_save(&harness.store("traced")?)?;
        Ok((was_called.load(Relaxed), saved))
    }));
    Ok(scenarios)
}
