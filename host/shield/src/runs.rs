//! The runs that a server holds open.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bulwark_core::trace::{Ending, Outcome};
use bulwark_sim::{LoadedLayer, ProductionRun};
use tokio::time::Instant;

use crate::egress::ShieldRun;
use crate::refusal::{RefusalCode, ShieldRefusal};

struct OpenRun {
    run: ShieldRun,
    /// The watchdog's guards that the run was opened with.
    guards: Vec<Arc<LoadedLayer>>,
    has_called_a_model: AtomicBool,
    last_used: Mutex<Instant>,
    users: AtomicUsize,
}

/// A handle on an open run. The run does not count as idle while one exists.
pub struct RunHandle(Arc<OpenRun>);

impl RunHandle {
    fn new(run: Arc<OpenRun>) -> Self {
        run.users.fetch_add(1, Relaxed);
        Self(run)
    }

    pub fn guards(&self) -> &[Arc<LoadedLayer>] {
        &self.0.guards
    }

    /// Notes that the run calls a model, and returns whether this is its first such call.
    pub fn note_model_call(&self) -> bool {
        !self.0.has_called_a_model.swap(true, Relaxed)
    }

    pub fn run(&self) -> &ShieldRun {
        &self.0.run
    }

    pub fn production(&self) -> &ProductionRun {
        &self.0.run.production
    }
}

impl Drop for RunHandle {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Relaxed);
        *self.0.last_used.lock().expect("no holder panics") = Instant::now();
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

    fn open(&self) -> MutexGuard<'_, BTreeMap<String, Arc<OpenRun>>> {
        self.open.lock().expect("no holder panics")
    }

    pub fn count(&self) -> usize {
        self.open().len()
    }

    /// Whether none is open, and nothing of the closed ones is in flight.
    pub fn are_drained(&self) -> bool {
        self.count() == 0 && Arc::strong_count(&self.closing) == 1
    }

    pub fn add(&self, run: ShieldRun, guards: Vec<Arc<LoadedLayer>>) -> Result<RunHandle, ShieldRefusal> {
        let mut open = self.open();
        if open.contains_key(run.production.id()) {
            return Err(RefusalCode::RUN_EXISTS.because("a run with this id is open"));
        }
        if open.len() >= self.max_runs {
            return Err(RefusalCode::TOO_MANY_RUNS
                .because(format!("{} runs are open, which is all that `--max-runs` allows", self.max_runs)));
        }
        let added = Arc::new(OpenRun {
            run,
            guards,
            has_called_a_model: AtomicBool::new(false),
            last_used: Mutex::new(Instant::now()),
            users: AtomicUsize::new(0),
        });
        open.insert(added.run.production.id().into(), added.clone());
        Ok(RunHandle::new(added))
    }

    pub fn get(&self, id: &str) -> Result<RunHandle, ShieldRefusal> {
        self.open().get(id).cloned().map(RunHandle::new).ok_or_else(unknown_run)
    }

    /// Closes a run on its own task, so that a client that hangs up cannot cut a hand-off short.
    pub fn close(
        &self,
        id: &str,
        ending: Ending,
    ) -> Result<impl Future<Output = Option<Ending>> + use<>, ShieldRefusal> {
        let closed = self.open().remove(id).ok_or_else(unknown_run)?;
        let ((done, ended), closing, log) = (tokio::sync::oneshot::channel(), self.closing.clone(), self.log);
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
        Ok(async { ended.await.ok() })
    }

    /// Closes as crashed each run that has been idle for this long, or every run. Returns how many.
    pub fn close_as_crashed(&self, idle: Option<Duration>, cause: &str) -> usize {
        let is_idle = |open: &OpenRun, idle| {
            open.users.load(Relaxed) == 0
                && open.run.production.is_settled()
                && open.last_used.lock().expect("no holder panics").elapsed() >= idle
        };
        let ids: Vec<_> = self
            .open()
            .iter()
            .filter(|(_, run)| idle.is_none_or(|idle| is_idle(run, idle)))
            .map(|(id, _)| id.clone())
            .collect();
        for id in &ids {
            (self.log)(&format!("run {id}: closed as crashed, since {cause}"));
            drop(self.close(id, Ending::with_cause(Outcome::Crashed, cause.into())));
        }
        ids.len()
    }
}
