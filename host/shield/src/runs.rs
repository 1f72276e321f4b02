//! The runs that a server holds open.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bulwark_core::trace::{Ending, Outcome};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::refusal::{RefusalCode, ShieldRefusal, ShieldResult};
use crate::shield::ShieldRun;

struct OpenRun {
    run: ShieldRun,
    has_called_a_model: AtomicBool,
    last_used: Mutex<Instant>,
}

/// A handle on an open run. The run does not count as idle while one exists.
pub struct RunHandle(Arc<OpenRun>);

impl RunHandle {
    /// Notes that the run calls a model, and returns whether this is its first such call.
    pub fn note_model_call(&self) -> bool {
        !self.0.has_called_a_model.swap(true, Relaxed)
    }
}

impl Deref for RunHandle {
    type Target = ShieldRun;

    fn deref(&self) -> &ShieldRun {
        &self.0.run
    }
}

impl Drop for RunHandle {
    fn drop(&mut self) {
        *self.0.last_used.lock() = Instant::now();
    }
}

pub struct OpenRuns {
    open: Mutex<BTreeMap<String, Arc<OpenRun>>>,
    max_runs: usize,
    /// A counter of closed runs with work in flight. Each holds a clone until that work has finished.
    closing: Arc<()>,
    log: fn(&str),
}

fn unknown_run() -> ShieldRefusal {
    RefusalCode::UNKNOWN_RUN.because("the run was never opened, is closed, or has expired")
}

impl OpenRuns {
    pub fn new(max_runs: usize, log: fn(&str)) -> Self {
        Self { open: Mutex::default(), max_runs, closing: Arc::default(), log }
    }

    pub fn count(&self) -> usize {
        self.open.lock().len()
    }

    /// Whether none is open, and nothing of the closed ones is in flight.
    pub fn are_drained(&self) -> bool {
        self.count() == 0 && Arc::strong_count(&self.closing) == 1
    }

    pub fn add(&self, run: ShieldRun) -> ShieldResult<RunHandle> {
        let mut open = self.open.lock();
        if open.contains_key(run.production.id()) {
            return Err(RefusalCode::RUN_EXISTS.because("a run with this id is open"));
        }
        if open.len() >= self.max_runs {
            let message = format!("{} runs are open, which is all that `--max-runs` allows", self.max_runs);
            return Err(RefusalCode::TOO_MANY_RUNS.because(message));
        }
        let last_used = Mutex::new(Instant::now());
        let added = Arc::new(OpenRun { run, has_called_a_model: false.into(), last_used });
        open.insert(added.run.production.id().into(), added.clone());
        Ok(RunHandle(added))
    }

    pub fn get(&self, id: &str) -> ShieldResult<RunHandle> {
        self.open.lock().get(id).cloned().map(RunHandle).ok_or_else(unknown_run)
    }

    /// Closes a run on its own task, so that a client that hangs up cannot cut a hand-off short.
    pub fn close(&self, id: &str, ending: Ending) -> ShieldResult<oneshot::Receiver<Ending>> {
        let closed = self.open.lock().remove(id).ok_or_else(unknown_run)?;
        let ((done, ended), closing, log) = (oneshot::channel(), self.closing.clone(), self.log);
        tokio::spawn(async move {
            let run = &closed.run;
            let ending = run.production.close(ending).await;
            if let Some(cause) = ending.cause.as_ref().filter(|_| ending.fix_failed) {
                log(&format!("run {}: {cause}", run.production.id()));
            }
            let _ = done.send(ending);
            run.production.settle().await;
            drop(closing);
        });
        Ok(ended)
    }

    /// Closes as crashed each run that has been idle for this long, or every run. Returns how many.
    pub fn close_as_crashed(&self, idle: Option<Duration>, cause: &str) -> usize {
        let is_idle = |open: &Arc<OpenRun>, idle| {
            let has_handles = Arc::strong_count(open) > 1;
            !has_handles && open.run.production.is_settled() && open.last_used.lock().elapsed() >= idle
        };
        let open = self.open.lock();
        let expired = open.iter().filter(|(_, run)| idle.is_none_or(|idle| is_idle(run, idle)));
        let ids = Vec::from_iter(expired.map(|(id, _)| id.clone()));
        drop(open);
        for id in &ids {
            (self.log)(&format!("run {id}: closed as crashed, since {cause}"));
            drop(self.close(id, Ending::with_cause(Outcome::Crashed, cause.into())));
        }
        ids.len()
    }
}
