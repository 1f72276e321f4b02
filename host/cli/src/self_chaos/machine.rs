//! Failures of the machine: workers, checkpoints, the disk and the trace collector.

use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bulwark_audit::{AuditContext, AuditPass};
use bulwark_fix::FixResult;
use bulwark_fix::blue::PlaybookFixer;
use bulwark_publish::collector::Collector;
use bulwark_report::self_chaos::SelfChaosOutcome;
use bulwark_store::{AUDITS, RunId, Store, run_files};
use serde_json::{Value, json};

use super::{Lab, TRIALS, essence};
use crate::traces::Export;

impl Lab {
    fn store(&self, name: &str) -> Result<Store> {
        Ok(Store::create(&self.scratch.path().join(name))?)
    }

    fn audit(&self, store: &Store) -> Result<Value> {
        let plan = bulwark_audit::AuditOptions {
            packs: Vec::new(),
            seed: self.seed,
            trials: TRIALS,
            max_faults: 1,
            passes: &AuditPass::ALL,
            fresh: false,
            context: &AuditContext::default(),
            analyst: None,
            reviewer: None,
            start_timer: &|| Box::new(|| 0.0),
        };
        let runner = &self.session.runner;
        Ok(json!(bulwark_audit::run(
            runner,
            &plan,
            &store.target_folder(AUDITS, &runner.target.name),
            &|_| {}
        )?))
    }

    /// Runs the loop and saves it. Returns the run's folder, and the result as that holds it.
    fn fix_and_save(&self, store: &Store) -> Result<(PathBuf, Value)> {
        let files =
            [(run_files::RESULT.into(), essence(&self.fix(&mut PlaybookFixer::default())?).to_string())];
        let record =
            self.session.record(RunId::new("fix"), self.seed, &self.session.runner.original_stack)?;
        let path = self.session.shelve(store, &record, files.into(), "proven")?;
        let saved = serde_json::from_slice(&std::fs::read(path.join(run_files::RESULT))?)?;
        Ok((path, saved))
    }
}

/// A collector of our own on loopback, which hangs up on every caller, and whether one has called.
fn dead_collector() -> Result<(Collector, Arc<AtomicBool>)> {
    let (listener, was_called) =
        (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, Arc::new(AtomicBool::new(false)));
    let (collector, calls) = (
        Collector::local(format!("http://{}/v1/traces", listener.local_addr()?).parse()?),
        was_called.clone(),
    );
    std::thread::spawn(move || listener.incoming().for_each(|_| calls.store(true, Relaxed)));
    Ok((collector, was_called))
}

pub(super) fn scenarios(lab: &mut Lab, playbook: &FixResult) -> Result<Vec<SelfChaosOutcome>> {
    let (control, store) = (essence(playbook), lab.store("audit")?);
    let (audited, checkpoint) = (
        lab.audit(&store)?,
        store.target_folder(AUDITS, &playbook.before.target).path().join(AuditPass::Reconnaissance.file()),
    );
    let mut scenarios = vec![
        lab.scenario("A worker panics", &control, || {
            lab.watch.is_armed.store(true, Relaxed);
            let result = lab.fix(&mut PlaybookFixer::default())?;
            Ok((!lab.watch.is_armed.swap(false, Relaxed), essence(&result)))
        }),
        lab.scenario("A checkpoint is corrupt", &audited, || {
            // It is still valid JSON, so only its digest can tell.
            let sound = std::fs::read_to_string(&checkpoint)?;
            let corrupt = sound.replace("trials fail", "trials pass");
            std::fs::write(&checkpoint, &corrupt)?;
            Ok((corrupt != sound, lab.audit(&store)?))
        }),
        lab.scenario("A checkpoint is missing", &audited, || {
            Ok((std::fs::remove_file(&checkpoint).is_ok(), lab.audit(&store)?))
        }),
        lab.scenario("The disk is full for checkpoints", &audited, || {
            let full = lab.store("full")?.with_full_disk();
            let result = lab.audit(&full)?;
            Ok((
                !full
                    .target_folder(AUDITS, &playbook.before.target)
                    .path()
                    .join(AuditPass::Reconnaissance.file())
                    .exists(),
                result,
            ))
        }),
        lab.scenario("The disk is full for the run", &control, || {
            let (path, saved) = lab.fix_and_save(&lab.store("full")?.with_full_disk())?;
            let rescue = path.ancestors().nth(2).filter(|_| !path.starts_with(lab.scratch.path()));
            rescue.iter().try_for_each(std::fs::remove_dir_all)?;
            Ok((rescue.is_some(), saved))
        }),
    ];
    let (collector, was_called) = dead_collector()?;
    lab.session.export = Some(Arc::new(Export::to(vec![Ok(collector)])));
    scenarios.push(lab.scenario("The trace collector is down", &control, || {
        let (_, saved) = lab.fix_and_save(&lab.store("traced")?)?;
        Ok((was_called.load(Relaxed), saved))
    }));
    Ok(scenarios)
}
