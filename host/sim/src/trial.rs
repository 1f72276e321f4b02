//! What the parties in one trial share: its clock, its record, its wiring, and the reasons to end it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};

use bulwark_common::http::{Reply, Request};
use bulwark_common::limits::MAX_NOTE_CHARS;
use bulwark_common::seed::Digest;
use bulwark_common::text::clip;
use bulwark_core::Target;
use bulwark_core::choice::{Choices, Steering};
use bulwark_core::route::RoutedRequest;
use bulwark_core::trace::{Call, Ending, EventKind, Outcome, Party, TraceEvent, Turn};
use bulwark_core::variation::Variation;
use bulwark_redact::{without_earlier_secrets, without_secrets};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::bindings::middleware;
use crate::clock::TrialClock;
use crate::layer::LoadedLayer;
use crate::message::{self, HangUp, PendingResponse, Responder, Response};
use crate::production::ProductionState;
use crate::{World, backend, layer};

pub struct RunningTrial {
    /// The target's backends and models. `None` in production, and while a layer is only being checked.
    pub world: Option<World>,
    /// Set if this is a production run and not a trial.
    pub production: Option<ProductionState>,
    pub target: Arc<Target>,
    pub seed: u64,
    pub variation: Option<Variation>,
    pub clock: TrialClock,
    /// The fixes, then the faults: the first is nearest the agent.
    pub layers: Vec<(Arc<LoadedLayer>, mpsc::UnboundedSender<layer::LayerJob>)>,
    /// How many of the layers are fixes.
    pub fix_count: usize,
    /// For each service, the backend component that answers for it, if any.
    pub backends: Vec<Option<mpsc::UnboundedSender<backend::BackendJob>>>,
    state: Mutex<TrialState>,
    /// Whether the agent must end. It is kept outside the lock, since every host call checks it.
    interrupted: AtomicBool,
    in_flight: AtomicUsize,
    changed: Notify,
}

pub struct TrialState {
    pub events: Vec<TraceEvent>,
    pub sent: Vec<Call>,
    pub served: Vec<Call>,
    pub unanswered: Vec<Call>,
    pub choices: Choices,
    pub requests: u64,
    pub steps: u64,
    pub sent_bytes: u64,
    pub served_bytes: u64,
    /// The turns that have begun. The next field holds the tasks of those still to come.
    pub turns: Vec<Turn>,
    pub remaining_tasks: VecDeque<String>,
    pub sample: Option<Digest>,
    /// The reply that each idempotency key first succeeded with, by endpoint.
    pub idempotent_replies: BTreeMap<(usize, String), Reply>,
    /// How often each request has been answered from a cassette, by its service and its first recording.
    pub replayed: BTreeMap<(usize, usize), usize>,
    /// The reason, if a layer stopped the agent.
    pub stopped: Option<String>,
    /// The ending and the time in ms, if the trial was cut off.
    pub cut_off: Option<(Ending, u64)>,
    /// The error, if the trial failed and so has no verdict.
    pub failure: Option<anyhow::Error>,
}

/// Counts a request as in flight until it is dropped. The ledger is read only when none are left.
pub struct InFlight(Arc<RunningTrial>);

impl Drop for InFlight {
    fn drop(&mut self) {
        if self.0.in_flight.fetch_sub(1, Relaxed) == 1 {
            self.0.changed.notify_waiters();
        }
    }
}

/// A request on its way towards the backend.
pub struct Delivery {
    pub routed: Arc<RoutedRequest>,
    pub responder: Responder,
    /// The agent's hang-up signal if a fix forwarded the agent's write, and otherwise the caller's own.
    pub agent: HangUp,
    pub in_flight: InFlight,
}

impl RunningTrial {
    /// Creates a trial with no layers or backends; [`World`](crate::World) adds those.
    pub fn new(target: Arc<Target>, seed: u64, steering: Steering) -> Self {
        let state = TrialState {
            events: Vec::new(),
            sent: Vec::new(),
            served: Vec::new(),
            unanswered: Vec::new(),
            choices: Choices::steered(seed, steering),
            requests: 0,
            steps: 0,
            sent_bytes: 0,
            served_bytes: 0,
            turns: Vec::new(),
            remaining_tasks: VecDeque::new(),
            sample: None,
            idempotent_replies: BTreeMap::new(),
            replayed: BTreeMap::new(),
            stopped: None,
            cut_off: None,
            failure: None,
        };
        Self {
            backends: vec![None; target.services.len()],
            world: None,
            production: None,
            fix_count: 0,
            target,
            seed,
            variation: None,
            clock: TrialClock::default(),
            layers: Vec::new(),
            state: Mutex::new(state),
            interrupted: AtomicBool::new(false),
            in_flight: AtomicUsize::new(0),
            changed: Notify::new(),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, TrialState> {
        self.state.lock().expect("a trial has one thread, and a panic ends it")
    }

    pub fn record(&self, happening: EventKind) {
        if let Some(real) = &self.production {
            return real.record(&self.target, happening);
        }
        let at_ms = self.clock.now_ms();
        self.state().events.push(TraceEvent { at_ms, kind: happening });
    }

    pub fn start_clock(&self, is_virtual: bool) {
        if self.clock.start(is_virtual) {
            self.changed.notify_waiters();
        }
    }

    pub fn in_flight(self: &Arc<Self>) -> InFlight {
        self.in_flight.fetch_add(1, Relaxed);
        InFlight(self.clone())
    }

    /// Matches a request to an endpoint. One that matches none is recorded, and gets a 404.
    pub fn route(&self, by: &Party, request: Request) -> Result<Arc<RoutedRequest>, Response> {
        self.target.route(request).map(Arc::new).map_err(|request| {
            let origin = self.target.services[request.service].url.origin().ascii_serialization();
            self.record_unmatched(by, &format!("{} {origin}{}", request.method, request.path_and_query().0));
            Response::not_found("No endpoint of the target matches this request.")
        })
    }

    /// Removes from a native agent's request the secrets in its earlier calls' headers. `None` if unchanged.
    pub fn without_earlier_secrets(&self, request: &Request) -> Option<Request> {
        if self.target.is_sandboxed() {
            return None;
        }
        without_earlier_secrets(request, self.state().sent.iter().map(|call| &call.routed.request.headers))
    }

    pub fn record_unmatched(&self, by: &Party, request: &str) {
        self.record(EventKind::Unmatched {
            by: by.clone(),
            request: clip(&without_secrets(request), MAX_NOTE_CHARS),
        });
    }

    /// Hands a request to the first layer from `position` on that is bound to its endpoint, or to the backend.
    pub fn dispatch(
        self: &Arc<Self>,
        position: usize,
        routed: Arc<RoutedRequest>,
        agent: Option<HangUp>,
    ) -> PendingResponse {
        let (responder, pending) = message::response_channel();
        let layer = self.layers[position..].iter().find(|(layer, _)| layer.handles(routed.endpoint));
        let agent = agent.unwrap_or_else(|| responder.hang_up_signal());
        let delivery = Delivery { routed, responder, agent, in_flight: self.in_flight() };
        match layer {
            // If the layer has trapped, the job is dropped, which breaks the connection.
            Some((_, jobs)) => drop(jobs.send(layer::LayerJob::Handle(delivery))),
            None => match &self.production {
                Some(_) if self.is_aborted() => {}
                Some(real) => real.deliver(delivery),
                None => backend::deliver(self, delivery),
            },
        }
        pending
    }

    /// Passes a value through the layers that need it, from the backend's side to the agent's.
    pub async fn pass_through_layers<T: Clone>(
        &self,
        positions: std::ops::Range<usize>,
        needs: impl Fn(&LoadedLayer) -> bool,
        job: impl Fn(T, oneshot::Sender<T>) -> layer::LayerJob,
        mut value: T,
    ) -> T {
        for (_, jobs) in self.layers[positions].iter().rev().filter(|(layer, _)| needs(layer)) {
            let (done, answer) = oneshot::channel();
            let _ = jobs.send(job(value.clone(), done));
            tokio::select! {
                biased;
                () = self.wait_until(Self::is_aborted) => break,
                Ok(changed) = answer => value = changed,
            }
        }
        value
    }

    /// Starts the next turn, and returns its task after the faults and fixes. `None` if no turn is left.
    pub async fn begin_turn(&self) -> Option<String> {
        let (task, index) = {
            let mut state = self.state();
            let task = state.remaining_tasks.pop_front()?;
            state.turns.push(Turn { task: task.clone(), answer: String::new() });
            (task, state.turns.len() - 1)
        };
        if index > 0 {
            self.record(EventKind::Turn(index));
        }
        let for_task = |layer: &LoadedLayer| layer.needs_task;
        let arrived = self
            .pass_through_layers(self.fix_count..self.layers.len(), for_task, layer::LayerJob::Task, task)
            .await;
        self.state().turns[index].task.clone_from(&arrived);
        Some(self.pass_through_layers(0..self.fix_count, for_task, layer::LayerJob::Task, arrived).await)
    }

    /// Passes the agent's ending through the layers, and returns the result. `None` if the trial was cut off.
    pub async fn conclude(&self, ending: Option<Ending>) -> Option<Ending> {
        let stopped = self.state().stopped.clone();
        let outcome = match (stopped, &ending) {
            _ if self.is_aborted() => return None,
            (Some(reason), _) => middleware::Outcome::Stopped(reason),
            (None, Some(Ending { cause: Some(cause), .. })) => middleware::Outcome::Crashed(cause.clone()),
            (None, Some(ending)) => middleware::Outcome::Answered(ending.answer.clone()),
            (None, None) => return None,
        };
        let printed = ending.map(|ending| ending.answer).unwrap_or_default();
        let outcome = self.pass_through_layers(
            0..self.layers.len(),
            |layer| layer.needs_outcome,
            layer::LayerJob::Outcome,
            outcome,
        );
        Some(match outcome.await {
            middleware::Outcome::Answered(answer) => Ending::with_answer(Outcome::Answered, answer),
            middleware::Outcome::HandedOff(answer) => Ending::with_answer(Outcome::HandedOff, answer),
            middleware::Outcome::Crashed(cause) | middleware::Outcome::Stopped(cause) => {
                Ending { answer: printed, ..Ending::with_cause(Outcome::Crashed, cause) }
            }
        })
    }

    /// Spawns a task for each layer, the first nearest the agent. Returns the shared trial and the tasks.
    pub fn spawn_layers<'a>(
        mut self,
        layers: impl Iterator<Item = &'a Arc<LoadedLayer>>,
    ) -> (Arc<Self>, Vec<JoinHandle<()>>) {
        let mut queues = Vec::new();
        for layer in layer::in_running_order(layers.collect()) {
            let (sender, jobs) = mpsc::unbounded_channel();
            self.layers.push((layer.clone(), sender));
            queues.push(jobs);
        }
        let trial = Arc::new(self);
        let start = |(position, jobs): (usize, _)| {
            tokio::spawn(trial.layers[position].0.clone().run(trial.clone(), position, jobs))
        };
        let tasks = queues.into_iter().enumerate().map(start).collect();
        (trial, tasks)
    }

    fn interrupt(&self, note: impl FnOnce(&mut TrialState)) {
        note(&mut self.state());
        self.interrupted.store(true, Relaxed);
        self.changed.notify_waiters();
    }

    pub fn stop(&self, reason: String) {
        self.interrupt(|state| _ = state.stopped.get_or_insert(reason));
    }

    pub fn cut_off(&self, ending: Ending) {
        let at_ms = self.clock.now_ms();
        self.interrupt(|state| {
            state.cut_off.get_or_insert((ending.clone(), at_ms)).0.fix_failed |= ending.fix_failed
        });
    }

    /// Cuts the trial off because the agent passed a limit. `what` completes "the agent …".
    pub fn agent_exceeded(&self, what: &str) {
        self.cut_off(Ending::with_cause(Outcome::Limit, format!("the agent {what}")));
    }

    pub fn fail(&self, error: anyhow::Error) {
        self.interrupt(|state| _ = state.failure.get_or_insert(error));
    }

    /// Whether the agent must end.
    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(Relaxed)
    }

    /// Whether the trial was cut off or has failed, so that the layers are no longer consulted either.
    pub fn is_aborted(&self) -> bool {
        let state = self.state();
        state.cut_off.is_some() || state.failure.is_some()
    }

    pub fn is_settled(&self) -> bool {
        self.in_flight.load(Relaxed) == 0
    }

    pub async fn wait_until(&self, condition: impl Fn(&Self) -> bool) {
        // One thread runs the whole trial, so nothing can change between the test and the wait.
        while !condition(self) {
            self.changed.notified().await;
        }
    }
}
