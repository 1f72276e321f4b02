//! Runs a native agent in trials. If the agent is a server, its processes are reused between trials.

use std::sync::Arc;

use anyhow::Result;
use bulwark_core::agent_server::AgentServer;
use bulwark_core::trace::{Ending, Outcome};
use bulwark_sim::{Agent, TrialHandle};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;

use crate::command;
use crate::launch::Launcher;
use crate::session::TrialSession;
use crate::worker::Worker;

const READY_HINT: &str =
    "it must listen on `{port}` or $PORT, unless `port` names its own, and answer `ready` with a 2xx";

pub struct NativeAgent {
    launcher: Launcher,
    /// Servers that are ready for reuse. A trial takes one out, so each serves one trial at a time.
    idle: Mutex<Vec<Worker>>,
}

impl Agent for NativeAgent {
    fn has_virtual_time(&self) -> bool {
        false
    }

    fn run(&self, trial: TrialHandle, task: String) -> LocalBoxFuture<'_, Result<Option<Ending>>> {
        self.run_trial(trial, task).boxed_local()
    }
}

impl NativeAgent {
    pub fn new(launcher: Launcher) -> Self {
        Self { launcher, idle: Mutex::default() }
    }

    async fn run_trial(&self, trial: TrialHandle, task: String) -> Result<Option<Ending>> {
        let session = Arc::new(TrialSession(trial.clone()));
        let Some(server) = &trial.target().agent.server else {
            return command::run_turns(&self.launcher, &session, task).await.map(Some);
        };
        let worker = self.acquire_worker(&trial, server).await?;
        trial.start_clock();
        let ending = worker.converse(&session, task).await?;
        // Reuse it only after a clean end. Otherwise it could carry this trial's work into the next.
        let has_answered = ending.as_ref().is_some_and(|ending| ending.outcome == Outcome::Answered);
        if has_answered && trial.is_idle() && !trial.is_interrupted() {
            self.idle.lock().push(worker);
        }
        Ok(ending)
    }

    async fn acquire_worker(&self, trial: &TrialHandle, server: &AgentServer) -> Result<Worker> {
        let warm = self.idle.lock().pop();
        if let Some(mut worker) = warm
            && worker.check_reusable()
            && prepare(&worker, trial, server, true).await.is_ok()
        {
            return Ok(worker);
        }
        let worker = Worker::start(&self.launcher, trial.target())?;
        prepare(&worker, trial, server, false).await.map(|()| worker)
    }
}

/// Gets a server ready. Its calls go to a warm-up trial, so that no verdict depends on trial order.
async fn prepare(worker: &Worker, trial: &TrialHandle, server: &AgentServer, is_warm: bool) -> Result<()> {
    let warm_up = Arc::new(TrialSession(trial.warm_up_trial().await?));
    let prepared = tokio::select! {
        biased;
        prepared = worker.prepare(&warm_up, is_warm) => prepared,
        // The check below reports the cause.
        () = warm_up.0.interrupted() => Ok(()),
        () = trial.interrupted() => Err(worker.not_ready_error(trial.target()).hint(READY_HINT).into()),
    };
    match warm_up.0.warm_up_problem()? {
        Some(flaw) => Err(server.origin.error(format!("before its first task, {flaw}")).into()),
        None => prepared,
    }
}
