//! A run in production: the fixes of a trial, wired as in a trial, with real time and real services behind them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulwark_common::http::{Disconnected, Request};
use bulwark_common::limits::{MAX_ACTS_LISTED, UPSTREAM_WAIT_MS};
use bulwark_core::Target;
use bulwark_core::route::RoutedRequest;
use bulwark_core::trace::{Ending, EventKind, Outcome};
use futures::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::layer::{LayerJob, LoadedLayer};
use crate::message::Response;
use crate::trial::{Delivery, RunningTrial};

/// How long to wait for the fixes to handle a task or an outcome, and for requests in flight to finish.
const WAIT_LIMIT: Duration = Duration::from_millis(UPSTREAM_WAIT_MS);

/// The real services behind the last fix, and the operator's log.
pub trait ProductionIo: Send + Sync {
    fn send(&self, request: Request) -> BoxFuture<'static, Result<Response, Disconnected>>;

    /// Logs a line for the operator.
    fn log(&self, line: &str);
}

/// A record of one action that a fix took.
#[derive(Clone)]
pub struct FixAction {
    pub fix: String,
    pub endpoint: Option<String>,
    pub what: String,
}

/// The reason that a production run refuses a request.
pub enum HaltReason {
    Stopped(String),
    /// A fix trapped or passed a limit. Unless it can be restarted, nothing more of the run reaches a service.
    Failed(String),
}

/// Replaces a trial's backend and trace in production, so that a long run's memory does not grow.
pub(crate) struct ProductionState {
    pub id: String,
    io: Arc<dyn ProductionIo>,
    actions: Mutex<Vec<FixAction>>,
    /// How often a fix has failed and been restarted, and the last cause.
    restarts: Mutex<(u64, String)>,
}

/// Awaits `work`. Returns `None` if it is still running long after its caller has `gone`.
async fn finish_unless_abandoned<T>(
    work: impl Future<Output = T>,
    gone: impl Future<Output = ()>,
) -> Option<T> {
    tokio::select! {
        biased;
        done = work => Some(done),
        () = async { gone.await; tokio::time::sleep(WAIT_LIMIT).await } => None,
    }
}

impl ProductionState {
    pub fn record(&self, target: &Target, happening: EventKind) {
        match happening {
            EventKind::Acted { by, endpoint, what } => {
                let endpoint = endpoint.map(|index| target.endpoints[index].name.clone());
                let on = endpoint.as_ref().map_or(String::new(), |name| format!(" on `{name}`"));
                self.io.log(&format!("run {}: {by}{on}: {what}", self.id));
                let mut acts = self.actions.lock().expect("no holder panics");
                if acts.len() < MAX_ACTS_LISTED {
                    acts.push(FixAction { fix: by.name.to_string(), endpoint, what });
                }
            }
            EventKind::Unmatched { by, request } => {
                self.io.log(&format!("run {}: {by} sent {request}, which matches no endpoint", self.id));
            }
            _ => {}
        }
    }

    /// Logs and counts the restart of a fix. Only the calls that the fix was handling fail.
    pub fn record_restart(&self, cause: String) {
        self.io.log(&format!("run {}: {cause}; it starts afresh", self.id));
        let mut restarts = self.restarts.lock().expect("no holder panics");
        *restarts = (restarts.0 + 1, cause);
    }

    /// Sends a request to its service on a separate task, so that it finishes even if its sender gives up.
    pub fn deliver(&self, Delivery { routed, responder, in_flight, .. }: Delivery) {
        let response = self.io.send(Arc::unwrap_or_clone(routed).request);
        tokio::spawn(async move {
            if let Some(Ok(response)) = finish_unless_abandoned(response, responder.gone()).await {
                responder.respond(response);
            }
            drop(in_flight);
        });
    }
}

/// One production run. Keep it on a single-threaded runtime. Dropping it drops the fixes' instances.
pub struct ProductionRun {
    trial: Arc<RunningTrial>,
    layers: Vec<JoinHandle<()>>,
}

impl Drop for ProductionRun {
    fn drop(&mut self) {
        self.layers.iter().for_each(JoinHandle::abort);
    }
}

impl ProductionRun {
    /// Starts a run. `seed` is for the fixes' random choices, such as jitter.
    pub fn open(
        target: Arc<Target>,
        fixes: &[Arc<LoadedLayer>],
        io: Arc<dyn ProductionIo>,
        id: String,
        seed: u64,
    ) -> Self {
        let mut trial = RunningTrial::new(target, seed, Default::default());
        let production = ProductionState { id, io, actions: Mutex::default(), restarts: Mutex::default() };
        (trial.production, trial.fix_count) = (Some(production), fixes.len());
        trial.start_clock(false);
        let (trial, layers) = trial.spawn_layers(fixes.iter());
        Self { trial, layers }
    }

    fn production(&self) -> &ProductionState {
        self.trial.production.as_ref().expect("it was opened as a real run")
    }

    pub fn id(&self) -> &str {
        &self.production().id
    }

    pub fn actions(&self) -> Vec<FixAction> {
        self.production().actions.lock().expect("no holder panics").clone()
    }

    pub fn check_running(&self) -> Result<(), HaltReason> {
        let state = self.trial.state();
        match (&state.failure, &state.cut_off, &state.stopped) {
            (Some(error), ..) => Err(HaltReason::Failed(format!("{error:#}"))),
            (_, Some((ending, _)), _) => Err(HaltReason::Failed(ending.cause.clone().unwrap_or_default())),
            (.., Some(reason)) => Err(HaltReason::Stopped(reason.clone())),
            _ => Ok(()),
        }
    }

    pub async fn halted(&self) {
        self.trial.wait_until(RunningTrial::is_interrupted).await;
    }

    async fn with_wait_limit<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let done = tokio::time::timeout(WAIT_LIMIT, work).await.ok();
        if done.is_none() {
            let cause = format!("a fix did not answer in {UPSTREAM_WAIT_MS} ms");
            self.trial.cut_off(Ending::with_cause(Outcome::Deadline, cause));
        }
        done
    }

    /// Passes a turn's task through the fixes, and returns it with their changes.
    pub async fn begin_turn(&self, task: String) -> Result<String, HaltReason> {
        self.check_running()?;
        let passed = self.trial.pass_through_layers(
            0..self.trial.fix_count,
            |layer| layer.needs_task,
            LayerJob::Task,
            task,
        );
        let task = self.with_wait_limit(passed).await;
        self.check_running().map(|()| task.unwrap_or_default())
    }

    /// The fixes that a request to this endpoint goes through, from the agent outwards.
    pub fn fixes_at(&self, endpoint: usize) -> impl DoubleEndedIterator<Item = &LoadedLayer> {
        self.trial.layers.iter().map(|(layer, _)| &**layer).filter(move |layer| layer.handles(endpoint))
    }

    /// Sends a request through the fixes.
    pub async fn send(&self, routed: RoutedRequest) -> Result<Result<Response, Disconnected>, HaltReason> {
        self.check_running()?;
        let restarts = || self.production().restarts.lock().expect("no holder panics").clone();
        let (earlier, _) = restarts();
        let response = self.unless_halted(self.trial.dispatch(0, Arc::new(routed), None)).await?;
        match (response.and_then(Response::check_connected), restarts()) {
            (Err(_), (count, cause)) if count > earlier => Err(HaltReason::Failed(cause)),
            (response, _) => Ok(response),
        }
    }

    /// Makes a `call` that bypasses the fixes. Like any other, it finishes even if its sender gives up.
    pub async fn send_bypassing_fixes<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T, Disconnected>> + Send + 'static,
    ) -> Result<Result<T, Disconnected>, HaltReason> {
        self.check_running()?;
        let ((mut done, answer), in_flight) = (oneshot::channel(), self.trial.in_flight());
        tokio::spawn(async move {
            if let Some(Ok(response)) = finish_unless_abandoned(call, done.closed()).await {
                let _ = done.send(response);
            }
            drop(in_flight);
        });
        self.unless_halted(async { answer.await.map_err(|_| Disconnected) }).await
    }

    async fn unless_halted<T>(
        &self,
        answer: impl Future<Output = Result<T, Disconnected>>,
    ) -> Result<Result<T, Disconnected>, HaltReason> {
        let answer = tokio::select! {
            biased;
            () = self.halted() => Err(Disconnected),
            answer = answer => answer,
        };
        self.check_running().map(|()| answer)
    }

    /// Passes the agent's ending through the fixes, and returns the run's final ending.
    pub async fn close(&self, ending: Ending) -> Ending {
        let concluded = self.with_wait_limit(self.trial.conclude(Some(ending))).await.flatten();
        match self.check_running() {
            Err(HaltReason::Failed(cause)) => {
                Ending { fix_failed: true, ..Ending::with_cause(Outcome::Crashed, cause) }
            }
            _ => concluded.expect("only a run that has failed has no ending"),
        }
    }

    pub fn is_settled(&self) -> bool {
        self.trial.is_settled()
    }

    /// Waits, for a limited time, until no request is in flight.
    pub async fn settle(&self) {
        let _ = tokio::time::timeout(WAIT_LIMIT, self.trial.wait_until(RunningTrial::is_settled)).await;
    }
}
