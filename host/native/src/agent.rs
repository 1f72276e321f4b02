//! Runs a native agent in trials. If the agent is a server, its processes are reused between trials.

use std::sync::Mutex;

use anyhow::Result;
use bulwark_core::agent_server::AgentServer;
use bulwark_core::trace::{Ending, Outcome};
use bulwark_sim::{Agent, TrialHandle};
use futures::FutureExt;
use futures::future::LocalBoxFuture;

use crate::command;
use crate::launch::Launcher;
use crate::session::TrialPort;
use crate::worker::Worker;

pub struct NativeAgent {
    launcher: Launcher,
    /// Servers that are ready for reuse. A trial takes one out, so each serves one trial at a time.
    idle: Mutex<Vec<Worker>>,
}

impl Agent for NativeAgent {
    fn has_virtual_time(&self) -> bool {
        false
    }

    fn run(&self, port: TrialHandle, task: String) -> LocalBoxFuture<'_, Result<Option<Ending>>> {
        let run = async move {
            match &port.target().agent.server {
                Some(server) => self.serve(&port, server, task).await,
                None => command::run_turns(&self.launcher, &TrialPort(port), task).await.map(Some),
            }
        };
        run.boxed_local()
    }
}

impl NativeAgent {
    pub fn new(launcher: Launcher) -> Self {
        Self { launcher, idle: Mutex::default() }
    }

    async fn serve(&self, port: &TrialHandle, server: &AgentServer, task: String) -> Result<Option<Ending>> {
        let worker = self.acquire_worker(port, server).await?;
        port.start_clock();
        let ending = worker.run_conversation(&self.launcher, &TrialPort(port.clone()), server, task).await?;
        // Reuse it only after a clean end. Otherwise it could carry this trial's work into the next.
        let has_answered = ending.as_ref().is_some_and(|ending| ending.outcome == Outcome::Answered);
        if has_answered && port.is_idle() && !port.is_interrupted() {
            self.idle.lock().expect("no holder panics").push(worker);
        }
        Ok(ending)
    }

    async fn acquire_worker(&self, port: &TrialHandle, server: &AgentServer) -> Result<Worker> {
        let warm = self.idle.lock().expect("no holder panics").pop();
        if let Some(mut worker) = warm
            && worker.check_reusable()
            && self.prepare(&worker, port, server, true).await.is_ok()
        {
            return Ok(worker);
        }
        let worker = Worker::start(&self.launcher, port.target(), server)?;
        self.prepare(&worker, port, server, false).await.map(|()| worker)
    }

    /// Gets a server ready. Its calls go to a warm-up trial, so that no verdict depends on trial order.
    async fn prepare(
        &self,
        worker: &Worker,
        port: &TrialHandle,
        server: &AgentServer,
        is_warm: bool,
    ) -> Result<()> {
        let warm_up = TrialPort(port.warm_up_trial().await?);
        let prepared = tokio::select! {
            biased;
            prepared = worker.prepare(&self.launcher, &warm_up, server, is_warm) => prepared,
            // The check below reports the cause.
            () = warm_up.0.interrupted() => Ok(()),
            () = port.interrupted() => {
                let late = format!("the agent's server was not ready in {} ms (limits.startup_ms)", port.target().limits.startup_ms);
                let error = server.origin.error(worker.with_error_line(&self.launcher, late));
                Err(error.hint("it must listen on `{port}` or $PORT, unless `port` names its own, and answer `ready` with a 2xx").into())
            }
        };
        match warm_up.0.warm_up_problem()? {
            Some(flaw) => Err(server.origin.error(format!("before its first task, {flaw}")).into()),
            None => prepared,
        }
    }
}
