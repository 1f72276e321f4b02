//! The runs that a server holds open.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bulwark_core::trace::{Ending, Outcome};
use bulwark_sim::{LoadedLayer, RealRun};
use tokio::time::Instant;

use crate::egress::Run;
use crate::refusal::{Code, Refusal};

struct Open {
    run: Run,
    /// The watchdog's guards that the run was opened with.
    guards: Vec<Arc<LoadedLayer>>,
    has_called_a_model: AtomicBool,
    last_used: Mutex<Instant>,
    users: AtomicUsize,
}

/// A handle on an open run. The run does not count as idle while one exists.
pub struct InUse(Arc<Open>);

impl InUse {
    fn new(run: Arc<Open>) -> Self {
        run.users.fetch_add(1, Relaxed);
        Self(run)
    }

    pub fn guards(&self) -> &[Arc<LoadedLayer>] {
        &self.0.guards
    }

    /// Notes that the run calls a model, and returns whether this is its first such call.
    pub fn is_first_model_call(&self) -> bool {
        !self.0.has_called_a_model.swap(true, Relaxed)
    }

    pub fn run(&self) -> &Run {
        &self.0.run
    }

    pub fn real(&self) -> &RealRun {
        &self.0.run.real
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Relaxed);
        *self.0.last_used.lock().expect("no holder panics") = Instant::now();
    }
}

pub struct Runs {
    open: Mutex<BTreeMap<String, Arc<Open>>>,
    most: usize,
    /// A counter of closed runs with work in flight. Each holds a clone until that work has finished.
    closing: Arc<()>,
    tell: fn(&str),
}

fn unknown() -> Refusal {
    Code::UNKNOWN_RUN.because("the run was never opened, is closed, or has expired")
}

impl Runs {
    pub fn new(most: usize, tell: fn(&str)) -> Self {
        Self { open: Mutex::default(), most, closing: Arc::default(), tell }
    }

    fn open(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Open>>> {
        self.open.lock().expect("no holder panics")
    }

    pub fn count(&self) -> usize {
        self.open().len()
    }

    /// Whether none is open, and nothing of the closed ones is in flight.
    pub fn are_over(&self) -> bool {
        self.count() == 0 && Arc::strong_count(&self.closing) == 1
    }

    pub fn add(&self, run: Run, guards: Vec<Arc<LoadedLayer>>) -> Result<InUse, Refusal> {
        let mut open = self.open();
        if open.contains_key(run.real.id()) {
            return Err(Code::RUN_EXISTS.because("a run with this id is open"));
        }
        if open.len() >= self.most {
            return Err(Code::TOO_MANY_RUNS
                .because(format!("{} runs are open, which is all that `--max-runs` allows", self.most)));
        }
        let added = Arc::new(Open {
            run,
            guards,
            has_called_a_model: AtomicBool::new(false),
            last_used: Mutex::new(Instant::now()),
            users: AtomicUsize::new(0),
        });
        open.insert(added.run.real.id().into(), added.clone());
        Ok(InUse::new(added))
    }

    pub fn get(&self, id: &str) -> Result<InUse, Refusal> {
        self.open().get(id).cloned().map(InUse::new).ok_or_else(unknown)
    }

    /// Closes a run on its own task, so that a client that hangs up cannot cut a hand-off short.
    pub fn close(
        &self,
        id: &str,
        ending: Ending,
    ) -> Result<impl Future<Output = Option<Ending>> + use<>, Refusal> {
        let closed = self.open().remove(id).ok_or_else(unknown)?;
        let ((done, ended), closing, tell) =
            (tokio::sync::oneshot::channel(), self.closing.clone(), self.tell);
        tokio::spawn(async move {
            let run = &closed.run;
            let ending = run.real.close(ending).await;
            if let Some(cause) = ending.cause.as_ref().filter(|_| ending.fix_failed) {
                tell(&format!("run {}: {cause}", run.real.id()));
            }
            let _ = done.send(ending);
            run.real.settle().await;
            drop(closing);
        });
        Ok(async { ended.await.ok() })
    }

    /// Closes as crashed each run that has been idle for this long, or every run. Returns how many.
    pub fn abandon(&self, idle: Option<Duration>, cause: &str) -> usize {
        let is_idle = |open: &Open, idle| {
            open.users.load(Relaxed) == 0
                && open.run.real.is_settled()
                && open.last_used.lock().expect("no holder panics").elapsed() >= idle
        };
        let ids: Vec<_> = self
            .open()
            .iter()
            .filter(|(_, run)| idle.is_none_or(|idle| is_idle(run, idle)))
            .map(|(id, _)| id.clone())
            .collect();
        for id in &ids {
            (self.tell)(&format!("run {id}: closed as crashed, since {cause}"));
            drop(self.close(id, Ending::with_cause(Outcome::Crashed, cause.into())));
        }
        ids.len()
    }
}
