//! A run in production: the fixes of a trial, wired as in a trial, with real time and real services behind them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulwark_core::Target;
use bulwark_core::http::Request;
use bulwark_core::limits::{MAX_ACTS_LISTED, UPSTREAM_WAIT_MS};
use bulwark_core::route::Routed;
use bulwark_core::trace::{Ending, Happening, Outcome};
use futures::future::BoxFuture;
use tokio::task::JoinHandle;

use crate::layer::{Job, LoadedLayer};
use crate::message::{self, Disconnected, Responder, Response};
use crate::trial::{Delivery, InFlight, Trial};

/// How long the fixes may take over a task or an outcome, and how long what is in flight may take to land.
const PATIENCE: Duration = Duration::from_millis(UPSTREAM_WAIT_MS);

/// What lies behind the last fix.
pub trait Outside: Send + Sync {
    fn send(&self, request: Request) -> BoxFuture<'static, Result<Response, Disconnected>>;

    /// Something that an operator should hear of.
    fn tell(&self, line: &str);
}

/// A fix stepped in.
#[derive(Clone)]
pub struct Act {
    pub fix: String,
    pub endpoint: Option<String>,
    pub what: String,
}

/// Why a run can only be closed.
pub enum Halt {
    Stopped(String),
    /// A fix trapped or passed a limit. Nothing more of the run reaches a service.
    Failed(String),
}

/// Takes the place of a trial's backend and its record, so that a long run does not grow.
pub(crate) struct Reality {
    pub id: String,
    outside: Arc<dyn Outside>,
    acts: Mutex<Vec<Act>>,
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

    pub fn deliver(&self, Delivery { routed, responder, in_flight }: Delivery) {
        self.send(Arc::unwrap_or_clone(routed).request, responder, in_flight);
    }

    /// On a task of its own, since a request that has left must land even if its sender gives up.
    fn send(&self, request: Request, responder: Responder, in_flight: InFlight) {
        let response = self.outside.send(request);
        tokio::spawn(async move {
            if let Ok(response) = response.await {
                responder.respond(response);
            }
            drop(in_flight);
        });
    }
}

/// It must stay on a runtime with one thread, as a trial does. Dropping it drops the fixes' instances.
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
    /// `seed` is for the fixes' own choices, such as jitter.
    pub fn open(
        target: Arc<Target>,
        fixes: &[Arc<LoadedLayer>],
        outside: Arc<dyn Outside>,
        id: String,
        seed: u64,
    ) -> Self {
        let mut trial = Trial::new(target, seed, Default::default());
        (trial.real, trial.fixes) = (Some(Reality { id, outside, acts: Mutex::default() }), fixes.len());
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

    /// The task as the fixes leave it.
    pub async fn begin_turn(&self, task: String) -> Result<String, Halt> {
        self.check()?;
        let passed = self.trial.consult(0..self.trial.fixes, |layer| layer.needs_task, Job::Task, task);
        let task = self.patiently(passed).await;
        self.check().map(|()| task.unwrap_or_default())
    }

    /// Sends a request through the fixes. One with no endpoint passes none.
    pub async fn send(
        &self,
        request: Result<Routed, Request>,
    ) -> Result<Result<Response, Disconnected>, Halt> {
        self.check()?;
        let pending = match request {
            Ok(routed) => self.trial.dispatch(0, Arc::new(routed)),
            Err(request) => {
                let (responder, pending) = message::exchange();
                self.reality().send(request, responder, self.trial.in_flight());
                pending
            }
        };
        let response = tokio::select! {
            biased;
            () = self.halted() => Err(Disconnected),
            response = pending => response,
        };
        self.check().map(|()| response)
    }

    /// Takes how the agent ended, and gives how the run does.
    pub async fn close(&self, ending: Ending) -> Ending {
        let concluded = self.patiently(self.trial.conclude(Some(ending))).await.flatten();
        match self.check() {
            Err(Halt::Failed(cause)) => {
                Ending { fix_failed: true, ..Ending::with_cause(Outcome::Crashed, cause) }
            }
            _ => concluded.expect("only a run that has failed has no ending"),
        }
    }

    /// Whether nothing is in flight.
    pub fn is_settled(&self) -> bool {
        self.trial.is_settled()
    }

    /// Waits until what is in flight has landed.
    pub async fn settle(&self) {
        let _ = tokio::time::timeout(PATIENCE, self.trial.until(Trial::is_settled)).await;
    }
}
