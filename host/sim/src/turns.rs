//! Passes each turn's task, and the agent's ending, through the layers.

use bulwark_core::trace::{Ending, EventKind, Outcome, Turn};
use tokio::sync::oneshot;

use crate::bindings::middleware;
use crate::trial::{LayerJob, LayerLink, RunningTrial};

impl RunningTrial {
    /// Passes a value through the given layers, from the backend's side to the agent's.
    async fn pass_through<T: Clone>(
        &self,
        layers: &[LayerLink],
        needs: fn(&LayerLink) -> bool,
        job: fn(T, oneshot::Sender<T>) -> LayerJob,
        mut value: T,
    ) -> T {
        for layer in layers.iter().rev().filter(|layer| needs(layer)) {
            let (done, answer) = oneshot::channel();
            layer.send(job(value.clone(), done));
            tokio::select! {
                biased;
                () = self.wait_until(Self::is_aborted) => break,
                Ok(changed) = answer => value = changed,
            }
        }
        value
    }

    /// Returns the task as the given layers have changed it.
    pub async fn pass_task(&self, layers: &[LayerLink], task: String) -> String {
        self.pass_through(layers, |layer| layer.needs_task, LayerJob::Task, task).await
    }

    /// Starts the next turn, and returns its task after the faults and fixes. `None` if no turn is left.
    pub async fn begin_turn(&self) -> Option<String> {
        let task = self.state().remaining_tasks.pop_front()?;
        let index = self.state().turns.len();
        self.state().turns.push(Turn { task: task.clone(), answer: String::new() });
        if index > 0 {
            self.record(EventKind::Turn(index));
        }
        let (fixes, faults) = self.layers.split_at(self.fix_count);
        let arrived = self.pass_task(faults, task).await;
        self.state().turns[index].task.clone_from(&arrived);
        Some(self.pass_task(fixes, arrived).await)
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
        let outcome =
            self.pass_through(&self.layers, |layer| layer.needs_outcome, LayerJob::Outcome, outcome);
        Some(match outcome.await {
            middleware::Outcome::Answered(answer) => Ending::with_answer(Outcome::Answered, answer),
            middleware::Outcome::HandedOff(answer) => Ending::with_answer(Outcome::HandedOff, answer),
            middleware::Outcome::Crashed(cause) | middleware::Outcome::Stopped(cause) => {
                Ending { answer: printed, ..Ending::with_cause(Outcome::Crashed, cause) }
            }
        })
    }
}
