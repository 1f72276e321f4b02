//! The `Agent` trait, which stands for the program under test, and its handle on a trial.

use std::sync::Arc;

use anyhow::Result;
use bulwark_common::seed::{self, Digest};
use bulwark_core::Target;
use bulwark_core::fault::FaultSetup;
use bulwark_core::trace::{Ending, first_gap};
use bytes::Bytes;
use futures::future::LocalBoxFuture;

use super::requests::{self, AGENT};
use crate::World;
use crate::clock::AgentTime;
use crate::message::PendingResponse;
use crate::trial::RunningTrial;

pub trait Agent: Send + Sync {
    fn time(&self) -> AgentTime;

    /// The hashes of the agent's file and of its granted folder, if it is a component.
    fn digests(&self) -> Vec<(&str, Digest)> {
        Vec::new()
    }

    /// Carries out a task, and any that [`TrialHandle::next_turn`] adds.
    /// It must end soon after [`TrialHandle::interrupted`], with `None`.
    /// An error means that the agent could not be run, and leaves no verdict.
    fn run(&self, handle: TrialHandle, task: String) -> LocalBoxFuture<'_, Result<Option<Ending>>>;
}

#[derive(Clone)]
pub struct TrialHandle {
    pub(crate) trial: Arc<RunningTrial>,
    pub(crate) world: World,
}

impl TrialHandle {
    pub fn target(&self) -> &Target {
        &self.trial.target
    }

    /// Waits until the agent must end, because a layer stopped it or the trial was cut off.
    pub async fn interrupted(&self) {
        self.trial.wait_until(RunningTrial::is_interrupted).await;
    }

    /// Cuts the trial off because the agent passed a limit. `what` completes "the agent …".
    pub fn exceeded(&self, what: &str) {
        self.trial.agent_exceeded(what);
    }

    pub fn is_interrupted(&self) -> bool {
        self.trial.is_interrupted()
    }

    /// Ends the trial with an error, so that it has no verdict.
    pub fn fail(&self, error: anyhow::Error) {
        self.trial.fail(error);
    }

    /// Starts a native agent's clock now. Otherwise the clock starts at the agent's first request.
    pub fn start_clock(&self) {
        self.trial.start_clock(false);
    }

    /// Derives a seed for the agent's own use. It differs from turn to turn.
    pub fn seed_for(&self, purpose: &str) -> u64 {
        seed::derive(self.trial.seed, purpose, self.trial.state().turns.len() as u64)
    }

    /// How many requests the agent has sent.
    pub fn request_count(&self) -> u64 {
        self.trial.state().requests
    }

    /// Records the answer to one turn, and returns the next task, or `None` if the conversation is over.
    pub async fn next_turn(&self, answer: &str) -> Option<String> {
        if self.trial.state().remaining_tasks.is_empty() || self.is_interrupted() {
            return None;
        }
        self.trial.state().set_answer(answer);
        self.trial.begin_turn().await.filter(|_| !self.is_interrupted())
    }

    /// Opens a warm-up trial, with no layers and no trace, for the calls that a server makes as it starts.
    pub async fn warm_up_trial(&self) -> Result<Self> {
        let (trial, backends) = self.world.spawn_trial(&[], &[], &FaultSetup::default(), self.trial.seed);
        self.world.set_up(&trial, &backends, &[]).await?;
        Ok(Self { trial, world: self.world.clone() })
    }

    /// Describes any limit or gap that a warm-up trial hit. Returns an error if its backend failed.
    pub fn warm_up_problem(&self) -> Result<Option<String>> {
        let mut state = self.trial.state();
        let passed_limit = state.cut_off.take().and_then(|(ending, _)| ending.cause);
        let problem = passed_limit.or_else(|| first_gap(self.target(), &state.events));
        state.failure.take().map_or(Ok(problem), Err)
    }

    /// Records that the agent asked for a host that no service has.
    pub fn record_unknown_host(&self, origin: &str) {
        if requests::count_request(&self.trial) {
            self.trial.record_unmatched(&AGENT, &format!("a request to {origin}"));
        }
    }

    /// Sends a request to the service with the given index, or to an undeclared host, which refuses it.
    /// The request is delivered even if the returned future is dropped.
    pub fn send<B>(&self, service: Option<usize>, request: http::Request<B>) -> PendingResponse
    where
        B: http_body::Body<Data = Bytes, Error: Send> + Send + 'static,
    {
        requests::send(&self.trial, service, request)
    }
}
