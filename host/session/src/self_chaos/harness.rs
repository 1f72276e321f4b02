//! Runs the loop on one fault, and compares a run in which something fails with a control.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bulwark_common::files::Files;
use bulwark_common::temp::TempFolder;
use bulwark_fix::blue::{Fixer, PlaybookFixer};
use bulwark_fix::judge::{AcceptanceCriteria, OverheadLimits};
use bulwark_fix::{FixEvent, FixOptions, FixResult};
use bulwark_red::Red;
use bulwark_report::self_chaos::SelfChaosOutcome;
use bulwark_runner::RunEvent;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::builder::SessionBuilder;
use crate::options::SessionOptions;
use crate::session::Session;

pub const TRIALS: u64 = 20;
const CRITERIA: AcceptanceCriteria =
    AcceptanceCriteria { slo: 0.9, overhead: OverheadLimits { latency: 0.25, steps: 0.25, reject: true } };

/// Collects what a run says it recovered from, and can make a worker panic.
#[derive(Default)]
pub struct Probe {
    recoveries: Mutex<Vec<String>>,
    /// Whether the next trial's worker panics.
    pub is_armed: AtomicBool,
}

impl Probe {
    fn observe(&self, event: &RunEvent) {
        match event {
            // Unlike `panic!`, it prints nothing.
            RunEvent::Trial { .. } if self.is_armed.swap(false, Relaxed) => {
                std::panic::resume_unwind(Box::new("injected"))
            }
            RunEvent::Recovered { what } => self.recoveries.lock().push((*what).into()),
            _ => {}
        }
    }

    fn observe_fix(&self, event: &FixEvent) {
        if let FixEvent::Judged(attempt) = event
            && attempt.trials == 0
            && !attempt.proposal.fixes.is_empty()
        {
            self.recoveries.lock().push(attempt.reasons.join(" "));
        }
    }
}

pub struct Harness {
    pub session: Session,
    pub probe: Arc<Probe>,
    pub scratch: TempFolder,
}

/// Returns the parts of a result that a failure outside the trials must not change.
pub fn invariants(result: &FixResult) -> Value {
    let judged: Vec<_> = result.attempts.iter().filter(|attempt| attempt.trials > 0).collect();
    let digests = [Some(&result.before), Some(&result.after), result.proof.as_ref()].map(|card| card?.digest);
    json!([result.proven, result.claim, result.stack, digests, judged, result.regressions])
}

impl Harness {
    /// Returns `None` if the target's trials do not repeat exactly, so that no control could be matched.
    fn open(options: &SessionOptions, files: &Files, faults: Vec<String>) -> Result<Option<Self>> {
        let probe = Arc::new(Probe::default());
        let observer = probe.clone();
        let mut options = SessionOptions { faults, expected_trials: u64::MAX, ..options.clone() };
        options.observer = Some(Arc::new(move |event| observer.observe(event)));
        let builder = SessionBuilder::new(options)?;
        let target = builder.load(Some(files.clone()))?;
        if !target.is_component() || target.has_live_model() {
            return Ok(None);
        }
        let mut session = builder.finish(target)?;
        session.progress.exporter = None;
        Ok(Some(Self { session, probe, scratch: TempFolder::new("self-chaos")? }))
    }

    /// Opens the target with one fault that the playbook alone mends. Also returns the run that shows it.
    pub fn prepare(options: &SessionOptions, files: Files) -> Result<Option<(Self, FixResult)>> {
        let Some(whole) = Self::open(options, &files, Vec::new())? else { return Ok(None) };
        let (_, scorecard) = Red::attack(&whole.session.runner, options.seed, TRIALS)?;
        let is_clean = scorecard.baseline.failed() == 0;
        for fault in scorecard.faults.into_iter().filter(|fault| is_clean && fault.score.failed() > 0) {
            let Some(harness) = Self::open(options, &files, vec![fault.name])? else { continue };
            let result = harness.fix(&mut PlaybookFixer::default())?;
            let fixes = || result.accepted().flat_map(|attempt| &attempt.proposal.fixes);
            let is_built_in = result.stack.edits.is_empty() && fixes().all(|fix| fix.component.is_none());
            if result.proven && result.accepted().count() == 1 && is_built_in {
                return Ok(Some((harness, result)));
            }
        }
        Ok(None)
    }

    pub fn fix(&self, fixer: &mut dyn Fixer) -> Result<FixResult> {
        let options = FixOptions { seed: self.session.options.seed, trials: TRIALS, criteria: CRITERIA };
        Ok(bulwark_fix::run(&self.session.runner, &options, fixer, &|event| self.probe.observe_fix(event))?.0)
    }

    /// Runs one scenario. `run` returns whether the failure was injected, and the result to compare.
    pub fn scenario(
        &self,
        name: &'static str,
        control: &Value,
        run: impl FnOnce() -> Result<(bool, Value)>,
    ) -> SelfChaosOutcome {
        self.probe.recoveries.lock().clear();
        let (injected, equals_control, error) = match run() {
            Ok((injected, result)) => (injected, result == *control, None),
            Err(error) => (true, false, Some(format!("{error:#}"))),
        };
        let events = take(&mut *self.probe.recoveries.lock());
        let recovered = injected && equals_control && !events.is_empty();
        SelfChaosOutcome { name, fault: None, injected, events, equals_control, recovered, error }
    }
}
