//! The `Agent` trait, which stands for the program under test, and its handle on a trial.

mod component;
mod folder;
mod http;
mod trial_handle;

use anyhow::Result;
use bulwark_common::seed::Digest;
use bulwark_core::trace::Ending;
use futures::future::LocalBoxFuture;

pub use self::trial_handle::TrialHandle;

pub trait Agent: Send + Sync {
    /// Whether the agent runs in virtual time. If not, its real time starts at its first request.
    fn has_virtual_time(&self) -> bool;

    /// The hashes of the agent's file and of its granted folder, if it is a component.
    fn digests(&self) -> Vec<(&str, Digest)> {
        Vec::new()
    }

    /// Carries out a task, and any that [`Port::next_turn`] adds.
    /// It must end soon after [`Port::interrupted`], with `None`.
    /// An error means that the agent could not be run, and leaves no verdict.
    fn run(&self, port: TrialHandle, task: String) -> LocalBoxFuture<'_, Result<Option<Ending>>>;
}
