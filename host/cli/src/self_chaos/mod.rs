//! `self-chaos`: the loop, run while Bulwark's own dependencies fail. It calls no real model and no real collector.

mod machine;
mod model;

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use bulwark_common::files::Files;
use bulwark_common::temp::TempFolder;
use bulwark_common::{InputError, SCHEMA};
use bulwark_fix::blue::{Fixer, PlaybookFixer};
use bulwark_fix::judge::{AcceptanceCriteria, OverheadLimits};
use bulwark_fix::{FixEvent, FixOptions, FixResult};
use bulwark_red::Red;
use bulwark_report::self_chaos::{SelfChaosOutcome, SelfChaosReport};
use bulwark_report::{page, terminal};
use bulwark_runner::event::RunEvent;
use serde_json::{Value, json};

use crate::args::{self, Common};
use crate::opening::Opening;
use crate::session::{self, Selection, Session};

const TRIALS: u64 = 20;
const STANDARD: AcceptanceCriteria =
    AcceptanceCriteria { slo: 0.9, overhead: OverheadLimits { latency: 0.25, steps: 0.25, reject: true } };

/// Sees every event, and is the seam in the workers.
#[derive(Default)]
struct Watch {
    recoveries: Mutex<Vec<String>>,
    /// The next trial's worker panics.
    is_armed: AtomicBool,
}

impl Watch {
    fn observe(&self, event: &RunEvent) {
        match event {
            // Unlike `panic!`, it prints nothing.
            RunEvent::Trial { .. } if self.is_armed.swap(false, Relaxed) => {
                std::panic::resume_unwind(Box::new("injected"))
            }
            RunEvent::Recovered { what } => self.note((*what).into()),
            _ => {}
        }
    }

    fn observe_fix(&self, event: &FixEvent) {
        if let FixEvent::Judged(attempt) = event
            && attempt.trials == 0
            && !attempt.proposal.fixes.is_empty()
        {
            self.note(attempt.reasons.join(" "));
        }
    }

    fn note(&self, recovery: String) {
        self.recoveries.lock().expect("no holder panics").push(recovery);
    }

    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.recoveries.lock().expect("no holder panics"))
    }
}

struct Lab {
    session: Session,
    watch: Arc<Watch>,
    seed: u64,
    scratch: TempFolder,
}

/// All of a result that a failure outside the trials must not change.
fn essence(result: &FixResult) -> Value {
    let judged = result.attempts.iter().filter(|attempt| attempt.trials > 0);
    let digests =
        [Some(&result.before), Some(&result.after), result.proof.as_ref()].map(|scorecard| scorecard?.digest);
    json!([
        result.proven,
        result.claim,
        result.stack,
        digests,
        judged.collect::<Vec<_>>(),
        result.regressions
    ])
}

impl Lab {
    /// `None` if the target's trials do not repeat exactly, so that no control could be matched.
    fn open(
        args: &args::SelfChaos,
        common: &Common,
        files: Files,
        faults: Vec<String>,
    ) -> Result<Option<Self>> {
        let watch = Arc::new(Watch::default());
        let observer = watch.clone();
        let selection = Selection {
            jobs: args.run.jobs,
            faults,
            trials: u64::MAX,
            observer: Some(Arc::new(move |event| observer.observe(event))),
            ..Selection::default()
        };
        let opening = Opening::new(common, selection)?;
        let target = opening.load(Some(files))?;
        if !target.is_repeatable() || target.has_live_model() {
            return Ok(None);
        }
        let session = Session { export: None, ..opening.session(target)? };
        Ok(Some(Self { session, watch, seed: args.seed, scratch: TempFolder::new("self-chaos")? }))
    }

    /// The target with one fault that the playbook alone mends, and the run that shows it.
    fn prepare(args: &args::SelfChaos, common: &Common, files: Files) -> Result<Option<(Self, FixResult)>> {
        let Some(whole) = Self::open(args, common, files.clone(), Vec::new())? else { return Ok(None) };
        let (_, scorecard) = Red::attack(&whole.session.runner, args.seed, TRIALS)?;
        for fault in scorecard
            .faults
            .into_iter()
            .filter(|fault| fault.score.failed() > 0 && scorecard.baseline.failed() == 0)
        {
            let Some(lab) = Self::open(args, common, files.clone(), vec![fault.name])? else { continue };
            let result = lab.fix(&mut PlaybookFixer::default())?;
            let is_plain = result.stack.edits.is_empty()
                && result
                    .accepted()
                    .flat_map(|attempt| &attempt.proposal.fixes)
                    .all(|fix| fix.component.is_none());
            if result.proven && result.accepted().count() == 1 && is_plain {
                return Ok(Some((lab, result)));
            }
        }
        Ok(None)
    }

    fn fix(&self, fixer: &mut dyn Fixer) -> Result<FixResult> {
        Ok(bulwark_fix::run(
            &self.session.runner,
            &FixOptions { seed: self.seed, trials: TRIALS, criteria: STANDARD },
            fixer,
            &|event| self.watch.observe_fix(event),
        )?
        .0)
    }

    /// `run` says whether the failure was injected, and what came of it.
    fn scenario(
        &self,
        name: &'static str,
        control: &Value,
        run: impl FnOnce() -> Result<(bool, Value)>,
    ) -> SelfChaosOutcome {
        self.watch.take();
        let (outcome, events) = (run(), self.watch.take());
        let (injected, equals_control) =
            outcome.as_ref().map_or((true, false), |(injected, result)| (*injected, result == control));
        let recovered = injected && equals_control && !events.is_empty();
        SelfChaosOutcome {
            name,
            fault: None,
            injected,
            events,
            equals_control,
            recovered,
            error: outcome.err().map(|error| format!("{error:#}")),
        }
    }
}

pub fn self_chaos(args: &args::SelfChaos) -> Result<bool> {
    let common = &args.run.common;
    let own = match session::find(&common.target) {
        Err(_) if common.target == Path::new(".") => None,
        files => Some(files?),
    };
    let mut prepared = own.clone().map(|files| Lab::prepare(args, common, files)).transpose()?.flatten();
    if prepared.is_none() && own.is_some() {
        terminal::note(
            "self-chaos needs a hermetic target with a failure that the playbook mends, so it uses a built-in one",
        );
    }
    for files in session::built_in() {
        if prepared.is_none() {
            prepared = Lab::prepare(args, &Common::default(), files)?;
        }
    }
    let (mut lab, control) = prepared.ok_or_else(|| {
        InputError::new("no target has a failure to mend on this seed").hint("try another `--seed`")
    })?;
    let mut scenarios = model::scenarios(&lab, &control)?;
    scenarios.extend(machine::scenarios(&mut lab, &control)?);
    let count = |is: fn(&SelfChaosOutcome) -> bool| scenarios.iter().filter(|scenario| is(scenario)).count();
    let result = SelfChaosReport {
        schema: SCHEMA,
        target: control.before.target.clone(),
        fault: control.before.faults[0].name.clone(),
        injected: count(|scenario| scenario.injected),
        recovered: count(|scenario| scenario.recovered),
        scenarios,
    };
    drop(lab);
    session::print(common.json, &result, |result| page::self_chaos(result).terminal())?;
    Ok(result.recovered == result.scenarios.len())
}
