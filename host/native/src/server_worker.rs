//! Gives each run of a trial to a server, as one request, and starts the server again after a kill.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use bulwark_core::trace::{Ending, Outcome};
use bulwark_sim::{TrialHandle, Worker, sleep_ms};

use crate::instance::Instance;
use crate::server::{Conversation, Delivery, Server};
use crate::session::{TrialSession, conversation_id};

struct ServerWorker<'a> {
    instance: &'a Instance,
    session: Arc<TrialSession>,
    /// It is `None` from a kill until the next start.
    server: RefCell<Option<Rc<Server<'a>>>>,
    conversation: Conversation,
}

/// Starts a server, gives it the trial's tasks, and serves its calls. Returns `None` if the trial was cut off.
pub async fn run_server(instance: &Instance, trial: &TrialHandle) -> Result<Option<Ending>> {
    let (target, conversation) = (trial.target(), Conversation::new(conversation_id(trial)));
    // The calls that a server makes as it first starts go to a trial of their own, which has no faults.
    let warm_up = Arc::new(TrialSession(trial.warm_up_trial().await?));
    let server = Server::start(instance, target)?;
    let prepared = tokio::select! {
        biased;
        () = trial.interrupted() => Err(server.not_ready_error(target).into()),
        prepared = server.prepare(&warm_up, &conversation) => prepared,
        // The check below reports the cause.
        () = warm_up.0.interrupted() => Ok(()),
    };
    if let Some(flaw) = warm_up.0.warm_up_problem()? {
        let settings = target.agent.server.as_ref().expect("the agent is a server");
        return Err(settings.origin.error(format!("before its first task, {flaw}")).into());
    }
    prepared?;
    trial.start_clock();
    let session = Arc::new(TrialSession(trial.clone()));
    let mut proxy = instance.launcher.proxy(&session, &instance.listeners[0].sockets)?;
    let worker = ServerWorker { instance, session, server: Some(Rc::new(server)).into(), conversation };
    let ending = proxy.serve_during(trial.deliver_tasks(&worker)).await?;
    // Kill the server before closing its connections, or it would react to their closing.
    instance.kill()?;
    proxy.close().await.map(|()| ending)
}

impl<'a> ServerWorker<'a> {
    fn server(&self) -> Rc<Server<'a>> {
        self.server.borrow().clone().expect("no run begins before the server has started again")
    }
}

impl Worker for ServerWorker<'_> {
    async fn work(&self, run: TrialHandle, task: String) -> Result<Option<Ending>> {
        self.instance.allow_for(&run);
        let (server, is_repeated) = (self.server(), || run.has_extra_runs());
        let delivery = Delivery {
            task,
            turn: run.turn(),
            run: run.run_id(),
            is_repeat: run.repeat_number().is_some(),
            is_repeated: &is_repeated,
        };
        tokio::select! {
            biased;
            () = run.interrupted() => Ok(None),
            ending = server.deliver(&self.session, &self.conversation, delivery) => ending.map(Some),
        }
    }

    async fn linger(&self) -> Result<Option<Ending>> {
        self.server().linger(&self.session).await
    }

    fn kill(&self) -> Result<()> {
        self.server.take();
        self.instance.kill()
    }

    /// What the server sends as it starts again is part of the trial, since it may be taking up unfinished work.
    async fn restart(&self) -> Result<Option<Ending>> {
        let (trial, limit_ms) = (&self.session.0, self.session.0.target().limits.startup_ms);
        let server = Rc::new(Server::start(self.instance, trial.target())?);
        self.server.replace(Some(server.clone()));
        let why = tokio::select! {
            biased;
            () = trial.interrupted() => return Ok(None),
            ready = server.wait_until_ready(&self.session, &self.conversation) => return ready.map(|()| None),
            cause = server.exited() => cause?,
            () = sleep_ms(limit_ms) => format!("it was not ready in {limit_ms} ms (limits.startup_ms)"),
        };
        Ok(Some(Ending::with_cause(Outcome::Crashed, format!("the server did not start again: {why}"))))
    }
}
