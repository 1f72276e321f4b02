//! One trial from start to finish: set up, task, run, outcome, settle, ledger.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bulwark_common::limits::SETTLE_MS;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::choice::{FIRES_LABEL, fault_chooser};
use bulwark_core::fault::{FaultSetup, StateOverride};
use bulwark_core::trace::{Ending, EventKind, Outcome, Party, Role, Trace};
use bulwark_core::variation::Variation;
use serde_json::{Map, Value};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep_until, timeout};

use crate::backend::{self, LoadedBackend};
use crate::engine::PLAIN_INSTANCES;
use crate::layer::LoadedLayer;
use crate::trial::RunningTrial;
use crate::{Agent, ModelSampler, Simulator, TrialHandle};

const SETTLE_LIMIT: Duration = Duration::from_millis(SETTLE_MS);

/// What every trial of a target shares, and no proposal can change.
#[derive(Clone)]
pub struct World {
    pub target: Arc<Target>,
    pub(crate) simulator: Arc<Simulator>,
    /// The backend components, with the main one first if there is one.
    backends: Arc<[Arc<LoadedBackend>]>,
    /// The source of live model replies. Without it, a model call that no cassette holds is a gap.
    pub models: Option<Arc<dyn ModelSampler>>,
}

/// The agent, fixes and faults of one trial. In both lists the first is nearest the agent.
#[derive(Clone, Copy)]
pub struct Parties<'a> {
    pub agent: &'a dyn Agent,
    pub fixes: &'a [Arc<LoadedLayer>],
    pub faults: &'a [Arc<LoadedLayer>],
    pub setup: &'a FaultSetup,
}

/// Builds the runtime for one trial. A paused one jumps to its next timer whenever every task is waiting.
pub(crate) fn runtime(paused: bool) -> Result<Runtime> {
    let mut builder = Builder::new_current_thread();
    if paused { builder.enable_time().start_paused(true) } else { builder.enable_all() }
        .build()
        .context("cannot start a trial's runtime")
}

type BackendQueues<'a> = [(&'a LoadedBackend, mpsc::UnboundedSender<backend::BackendJob>)];

impl World {
    pub fn new(simulator: Arc<Simulator>, target: Arc<Target>) -> Result<Self> {
        let by_service = target
            .services
            .iter()
            .enumerate()
            .filter_map(|(index, service)| Some((service.backend.as_ref()?, Some(index))));
        let specs: Vec<_> = target.backend.iter().map(|spec| (spec, None)).chain(by_service).collect();
        if let Some((spec, _)) = specs.get(PLAIN_INSTANCES as usize - 1) {
            return Err(spec
                .origin
                .error(format!("a target has at most {} backend components", PLAIN_INSTANCES - 1))
                .into());
        }
        let load = |(spec, service)| LoadedBackend::load(&simulator, &target, spec, service).map(Arc::new);
        let backends = specs.into_iter().map(load).collect::<Result<_>>()?;
        Ok(Self { target, simulator, backends, models: None })
    }

    /// Creates a world that can load the fixes of a production run, but cannot run trials.
    pub fn without_backends(simulator: Arc<Simulator>, target: Arc<Target>) -> Self {
        Self { target, simulator, backends: Arc::new([]), models: None }
    }

    /// Returns the hash of each component that a trial with these parties uses, by file name.
    pub fn digests(&self, parties: Parties) -> BTreeMap<String, Digest> {
        let backends = self.backends.iter().map(|backend| (backend.file.as_str(), backend.digest));
        let layers =
            parties.fixes.iter().chain(parties.faults).map(|layer| (layer.file.as_str(), layer.digest));
        backends
            .chain(layers)
            .chain(parties.agent.digests())
            .map(|(file, digest)| (file.into(), digest))
            .collect()
    }

    /// Runs one trial. An error is a failure of Bulwark, a backend or a fault, never a verdict on the agent.
    pub fn run(&self, parties: Parties, seed: u64) -> Result<Trace> {
        runtime(parties.agent.has_virtual_time())?.block_on(async {
            let (trial, backends) = self.spawn_trial(parties.fixes, parties.faults, parties.setup, seed);
            let trace = self.run_to_trace(parties, &trial, &backends).await;
            let failure = trial.state().failure.take();
            failure.map_or(trace, Err)
        })
    }

    /// Sets up a warm-up trial, which has no layers and whose trace is not kept.
    pub(crate) async fn warm_up_trial(&self, seed: u64) -> Result<Arc<RunningTrial>> {
        let (trial, backends) = self.spawn_trial(&[], &[], &FaultSetup::default(), seed);
        self.set_up(&trial, &backends, &[]).await?;
        Ok(trial)
    }

    fn spawn_trial(
        &self,
        fixes: &[Arc<LoadedLayer>],
        faults: &[Arc<LoadedLayer>],
        setup: &FaultSetup,
        seed: u64,
    ) -> (Arc<RunningTrial>, Vec<(&LoadedBackend, mpsc::UnboundedSender<backend::BackendJob>)>) {
        let mut trial = RunningTrial::new(self.target.clone(), seed, setup.steering.clone());
        trial.world = Some(self.clone());
        (trial.fix_count, trial.variation) = (fixes.len(), setup.variation.clone());
        let (mut backends, mut backend_jobs) = (Vec::new(), Vec::new());
        for backend in self.backends.iter() {
            let (sender, jobs) = mpsc::unbounded_channel();
            match backend.service {
                Some(service) => trial.backends[service] = Some(sender.clone()),
                None => trial.backends.fill(Some(sender.clone())),
            }
            backends.push((&**backend, sender));
            backend_jobs.push(jobs);
        }
        let (trial, _) = trial.spawn_layers(fixes.iter().chain(faults));
        for (backend, jobs) in self.backends.iter().zip(backend_jobs) {
            tokio::spawn(backend.clone().run(trial.clone(), jobs));
        }
        (trial, backends)
    }

    async fn run_to_trace(
        &self,
        parties: Parties<'_>,
        trial: &Arc<RunningTrial>,
        backends: &BackendQueues<'_>,
    ) -> Result<Trace> {
        if parties.agent.has_virtual_time() {
            trial.start_clock(true);
        }
        let fixtures = self.set_up(trial, backends, &parties.setup.states).await?;
        let ending = tokio::select! {
            biased;
            ending = run_agent(parties.agent, trial) => ending?,
            never = enforce_deadline(trial) => never,
        };
        let finished_ms = trial.clock.now_ms();
        trial.record(EventKind::Finished);
        // If this times out, a layer is waiting for something that will never come.
        let _ = timeout(SETTLE_LIMIT, trial.wait_until(RunningTrial::is_settled)).await;
        let mut ledger = Value::Object(Map::new());
        for (backend, jobs) in backends {
            self.merge_backend_value(
                backend,
                &mut ledger,
                call_backend(backend, jobs, backend::BackendJob::Ledger).await?,
            );
        }
        let mut state = trial.state();
        let (ending, elapsed_ms) = match (state.cut_off.take(), ending) {
            (Some((cut_off, at_ms)), _) => (cut_off, at_ms.min(finished_ms)),
            (None, ending) => (ending.context("the agent ended for no known reason")?, finished_ms),
        };
        let (events, sent, served) = (
            std::mem::take(&mut state.events),
            std::mem::take(&mut state.sent),
            std::mem::take(&mut state.served),
        );
        let mut turns = std::mem::take(&mut state.turns);
        turns.last_mut().into_iter().for_each(|last| last.answer.clone_from(&ending.answer));
        Ok(Trace {
            turns,
            sample: state.sample,
            fixtures,
            events,
            sent,
            served,
            unanswered: std::mem::take(&mut state.unanswered),
            choices: std::mem::take(&mut state.choices.record),
            ending,
            elapsed_ms,
            ledger,
        })
    }

    /// Sets up the backends, picks the trial's tasks, and returns its fixtures.
    async fn set_up(
        &self,
        trial: &RunningTrial,
        backends: &BackendQueues<'_>,
        states: &[StateOverride],
    ) -> Result<Value> {
        let tasks = &self.target.tasks;
        let listed = trial.state().choices.task(tasks.len());
        let mut task = listed.map(|index| tasks[index][0].clone());
        let mut fixtures = Value::Object(Map::new());
        for (backend, jobs) in backends {
            let changes = states
                .iter()
                .filter(|state| state.service == backend.service && draw_state_fault(trial, state))
                .cloned()
                .collect();
            let (supplied, facts) =
                call_backend(backend, jobs, |done| backend::BackendJob::Setup(task.clone(), changes, done))
                    .await?;
            task = task.or(supplied);
            self.merge_backend_value(backend, &mut fixtures, facts);
        }
        let missing = || {
            self.target
                .manifest
                .at("/backend")
                .error("the backend supplies no task, and the manifest lists none")
        };
        let later_turns = listed.into_iter().flat_map(|index| tasks[index][1..].iter().cloned());
        trial.state().remaining_tasks =
            std::iter::once(task.ok_or_else(missing)?).chain(later_turns).collect();
        Ok(fixtures)
    }

    /// Merges a backend's value into `whole`: the main backend's replaces it, others go under their service.
    fn merge_backend_value(&self, backend: &LoadedBackend, whole: &mut Value, part: Value) {
        match (backend.service, whole) {
            (None, whole) => *whole = part,
            (Some(service), Value::Object(fields)) => {
                drop(fields.insert(self.target.services[service].name.clone(), part))
            }
            (Some(_), _) => {}
        }
    }
}

/// Draws whether this trial starts from the changed state, and records it if so.
fn draw_state_fault(trial: &RunningTrial, state: &StateOverride) -> bool {
    let fires = trial.state().choices.choose(
        &fault_chooser(&state.name),
        "",
        FIRES_LABEL,
        &[1.0 - state.rate, state.rate],
    ) == Some(1);
    if fires {
        let what = format!("start from {}", Value::from(state.with.clone()));
        trial.record(EventKind::Acted {
            by: Party { role: Role::Fault, name: state.name.as_str().into() },
            endpoint: None,
            what,
        });
    }
    fires
}

async fn call_backend<T>(
    backend: &LoadedBackend,
    jobs: &mpsc::UnboundedSender<backend::BackendJob>,
    job: impl FnOnce(oneshot::Sender<T>) -> backend::BackendJob,
) -> Result<T> {
    let (done, answer) = oneshot::channel();
    let _ = jobs.send(job(done));
    let answer = timeout(SETTLE_LIMIT, answer).await.ok().and_then(Result::ok);
    answer.ok_or_else(|| anyhow!("the backend `{}` never answered", backend.file))
}

/// Runs the agent through the trial's turns. Returns `None` if it was cut off.
async fn run_turns(agent: &dyn Agent, trial: &Arc<RunningTrial>) -> Result<Option<Ending>> {
    match trial.begin_turn().await.filter(|_| !trial.is_interrupted()) {
        Some(task) => agent.run(TrialHandle(trial.clone()), task).await,
        None => Ok(None),
    }
}

/// Runs the agent and concludes the trial: all that counts against the deadline. `None` if it was cut off.
async fn run_agent(agent: &dyn Agent, trial: &Arc<RunningTrial>) -> Result<Option<Ending>> {
    let again =
        (trial.variation == Some(Variation::RepeatedTask)).then(|| trial.state().remaining_tasks.clone());
    let mut ending = run_turns(agent, trial).await?;
    if let Some((script, Ending { outcome: Outcome::Answered, answer, .. })) = again.zip(ending.as_ref()) {
        trial.state().turns.last_mut().into_iter().for_each(|turn| turn.answer.clone_from(answer));
        trial.state().remaining_tasks = script;
        ending = run_turns(agent, trial).await?;
    }
    if !agent.has_virtual_time() {
        // With the real process gone, nothing is left that needs real time.
        trial.start_clock(false);
        tokio::time::pause();
    }
    // Lets the agent's last requests and hang-ups be recorded before its end is.
    tokio::task::yield_now().await;
    Ok(trial.conclude(ending).await)
}

/// Cuts the trial off at its deadline. It never returns, so that the agent's future can finish.
async fn enforce_deadline<T>(trial: &RunningTrial) -> T {
    let limits = trial.target.limits;
    let _ = timeout(
        Duration::from_millis(limits.startup_ms),
        trial.wait_until(|trial| trial.clock.started_at().is_some()),
    )
    .await;
    let cause = match trial.clock.started_at() {
        Some(start) => {
            let runs = if trial.variation == Some(Variation::RepeatedTask) { 2 } else { 1 };
            sleep_until(start + Duration::from_millis(runs * limits.deadline_ms)).await;
            format!("the deadline of {} ms passed (limits.deadline_ms)", limits.deadline_ms)
        }
        None => format!(
            "the agent neither sent a request nor ended in {} ms (limits.startup_ms)",
            limits.startup_ms
        ),
    };
    trial.cut_off(Ending::with_cause(Outcome::Deadline, cause));
    std::future::pending().await
}
