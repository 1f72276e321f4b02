//! A run in production: the fixes of a trial, wired as in a trial, with real time and real services behind them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulwark_common::http::{Disconnected, Request};
use bulwark_common::limits::{MAX_ACTS_LISTED, UPSTREAM_WAIT_MS};
use bulwark_core::Target;
use bulwark_core::route::Routed;
use bulwark_core::trace::{Ending, Happening, Outcome};
use futures::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::layer::{Job, LoadedLayer};
use crate::message::Response;
use crate::trial::{Delivery, Trial};

/// How long to wait for the fixes to handle a task or an outcome, and for requests in flight to finish.
const PATIENCE: Duration = Duration::from_millis(UPSTREAM_WAIT_MS);

/// The real services behind the last fix, and the operator's log.
pub trait Outside: Send + Sync {
    fn send(&self, request: Request) -> BoxFuture<'static, Result<Response, Disconnected>>;

    /// Logs a line for the operator.
    fn tell(&self, line: &str);
}

/// A record of one action that a fix took.
#[derive(Clone)]
pub struct Act {
    pub fix: String,
    pub endpoint: Option<String>,
    pub what: String,
}

/// The reason that a production run refuses a request.
pub enum Halt {
    Stopped(String),
    /// A fix trapped or passed a limit. Unless it can be restarted, nothing more of the run reaches a service.
    Failed(String),
}

/// Replaces a trial's backend and trace in production, so that a long run's memory does not grow.
pub(crate) struct Reality {
    pub id: String,
    outside: Arc<dyn Outside>,
    acts: Mutex<Vec<Act>>,
    /// How often a fix has failed and been restarted, and the last cause.
    restarts: Mutex<(u64, String)>,
}

/// Awaits `work`. Returns `None` if it is still running long after its caller has `gone`.
async fn land<T>(work: impl Future<Output = T>, gone: impl Future<Output = ()>) -> Option<T> {
    tokio::select! {
        biased;
        done = work => Some(done),
        () = async { gone.await; tokio::time::sleep(PATIENCE).await } => None,
    }
}

impl Reality {
    pub fn note(&self, target: &Target, happening: Happening) {
        match happening {
            Happening::Acted { by, endpoint, what } => {
                let endpoint = endpoint.map(|index| target.endpoints[index].name.clone());
                let on = endpoint.as_ref().map_or(String::new(), |name| format!(" on `{name}`"));
                self.outside.tell(&format!("run {}: {by}{on}: {what}", self.id));
                let mut acts = self.acts.lock().expect("no holder panics");
                if acts.len() < MAX_ACTS_LISTED {
                    acts.push(Act { fix: by.name.to_string(), endpoint, what });
                }
            }
            Happening::Unmatched { by, request } => {
                self.outside
                    .tell(&format!("run {}: {by} sent {request}, which matches no endpoint", self.id));
            }
            _ => {}
        }
    }

    /// Logs and counts the restart of a fix. Only the calls that the fix was handling fail.
    pub fn note_restart(&self, cause: String) {
        self.outside.tell(&format!("run {}: {cause}; it starts afresh", self.id));
        let mut restarts = self.restarts.lock().expect("no holder panics");
        *restarts = (restarts.0 + 1, cause);
    }

    /// Sends a request to its service on a separate task, so that it finishes even if its sender gives up.
    pub fn deliver(&self, Delivery { routed, responder, in_flight, .. }: Delivery) {
        let response = self.outside.send(Arc::unwrap_or_clone(routed).request);
        tokio::spawn(async move {
            if let Some(Ok(response)) = land(response, responder.gone()).await {
                responder.respond(response);
            }
            drop(in_flight);
        });
    }
}

/// One production run. Keep it on a single-threaded runtime. Dropping it drops the fixes' instances.
pub struct RealRun {
    trial: Arc<Trial>,
    layers: Vec<JoinHandle<()>>,
}

impl Drop for RealRun {
    fn drop(&mut self) {
        self.layers.iter().for_each(JoinHandle::abort);
    }
}

impl RealRun {
    /// Starts a run. `seed` is for the fixes' random choices, such as jitter.
    pub fn open(
        target: Arc<Target>,
        fixes: &[Arc<LoadedLayer>],
        outside: Arc<dyn Outside>,
        id: String,
        seed: u64,
    ) -> Self {
        let mut trial = Trial::new(target, seed, Default::default());
        let reality = Reality { id, outside, acts: Mutex::default(), restarts: Mutex::default() };
        (trial.real, trial.fixes) = (Some(reality), fixes.len());
        trial.start_clock(false);
        let (trial, layers) = trial.with_layers(fixes.iter());
        Self { trial, layers }
    }

    fn reality(&self) -> &Reality {
        self.trial.real.as_ref().expect("it was opened as a real run")
    }

    pub fn id(&self) -> &str {
        &self.reality().id
    }

    pub fn acts(&self) -> Vec<Act> {
        self.reality().acts.lock().expect("no holder panics").clone()
    }

    pub fn check(&self) -> Result<(), Halt> {
        let state = self.trial.state();
        match (&state.failure, &state.cut_off, &state.stopped) {
            (Some(error), ..) => Err(Halt::Failed(format!("{error:#}"))),
            (_, Some((ending, _)), _) => Err(Halt::Failed(ending.cause.clone().unwrap_or_default())),
            (.., Some(reason)) => Err(Halt::Stopped(reason.clone())),
            _ => Ok(()),
        }
    }

    pub async fn halted(&self) {
        self.trial.until(Trial::is_interrupted).await;
    }

    async fn patiently<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let done = tokio::time::timeout(PATIENCE, work).await.ok();
        if done.is_none() {
            let cause = format!("a fix did not answer in {UPSTREAM_WAIT_MS} ms");
            self.trial.cut_off(Ending::with_cause(Outcome::Deadline, cause));
        }
        done
    }

    /// Passes a turn's task through the fixes, and returns it with their changes.
    pub async fn begin_turn(&self, task: String) -> Result<String, Halt> {
        self.check()?;
        let passed = self.trial.consult(0..self.trial.fixes, |layer| layer.needs_task, Job::Task, task);
        let task = self.patiently(passed).await;
        self.check().map(|()| task.unwrap_or_default())
    }

    /// The fixes that a request to this endpoint goes through, from the agent outwards.
    pub fn fixes_at(&self, endpoint: usize) -> impl DoubleEndedIterator<Item = &LoadedLayer> {
        self.trial.layers.iter().map(|(layer, _)| &**layer).filter(move |layer| layer.sees(endpoint))
    }

    /// Sends a request through the fixes.
    pub async fn send(&self, routed: Routed) -> Result<Result<Response, Disconnected>, Halt> {
        self.check()?;
        let restarts = || self.reality().restarts.lock().expect("no holder panics").clone();
        let (earlier, _) = restarts();
        let response = self.unless_halted(self.trial.dispatch(0, Arc::new(routed), None)).await?;
        match (response.and_then(Response::connected), restarts()) {
            (Err(_), (count, cause)) if count > earlier => Err(Halt::Failed(cause)),
            (response, _) => Ok(response),
        }
    }

    /// Makes a `call` that bypasses the fixes. Like any other, it finishes even if its sender gives up.
    pub async fn pass<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T, Disconnected>> + Send + 'static,
    ) -> Result<Result<T, Disconnected>, Halt> {
        self.check()?;
        let ((mut done, answer), in_flight) = (oneshot::channel(), self.trial.in_flight());
        tokio::spawn(async move {
            if let Some(Ok(response)) = land(call, done.closed()).await {
                let _ = done.send(response);
            }
            drop(in_flight);
        });
        self.unless_halted(async { answer.await.map_err(|_| Disconnected) }).await
    }

    async fn unless_halted<T>(
        &self,
        answer: impl Future<Output = Result<T, Disconnected>>,
    ) -> Result<Result<T, Disconnected>, Halt> {
        let answer = tokio::select! {
            biased;
            () = self.halted() => Err(Disconnected),
            answer = answer => answer,
        };
        self.check().map(|()| answer)
    }

    /// Passes the agent's ending through the fixes, and returns the run's final ending.
    pub async fn close(&self, ending: Ending) -> Ending {
        let concluded = self.patiently(self.trial.conclude(Some(ending))).await.flatten();
        match self.check() {
            Err(Halt::Failed(cause)) => {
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
        let _ = tokio::time::timeout(PATIENCE, self.trial.until(Trial::is_settled)).await;
    }
}
