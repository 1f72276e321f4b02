//! Answers a trial's model calls with samples from a live model.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use bulwark_common::http::Reply;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::route::RoutedRequest;

use crate::backend::reply_or_gap;
use crate::trial::{Delivery, RunningTrial};

pub trait ModelSampler: Send + Sync {
    /// Returns sample `number` of the model's reply to a request, with a digest that identifies the sample.
    /// It is the same every time, and may block. The inner error is a gap; the outer one ends the run.
    fn sample(
        &self,
        target: &Target,
        routed: &RoutedRequest,
        number: u64,
    ) -> Result<Result<(Digest, Reply), String>>;

    /// Whether a call has been refused for passing the run's cap.
    fn is_capped(&self) -> bool;
}

pub fn reply_with_sample(trial: &Arc<RunningTrial>, delivery: Delivery, number: u64) {
    let models = trial.world.as_ref().and_then(|world| world.models.clone());
    let (target, mut routed, asked_ms) =
        (trial.target.clone(), delivery.routed.clone(), trial.clock.now_ms());
    // Remove secrets from earlier calls first: a sample is redacted using only its own request.
    if let Some(request) = trial.without_earlier_secrets(&routed.request) {
        routed =
            Arc::new(RoutedRequest { request, endpoint: routed.endpoint, params: routed.params.clone() });
    }
    let fetch = move || match models {
        Some(models) => models.sample(&target, &routed, number),
        None => Ok(Err("this run calls no live model".into())),
    };
    let finish =
        move |trial: &Arc<RunningTrial>, fetched: Result<Result<(Digest, Reply), String>>| match fetched {
            Ok(sample) => {
                let reply = sample.map(|(identity, reply)| {
                    trial.state().sample.get_or_insert(identity);
                    Reply {
                        delay_ms: reply.delay_ms.saturating_sub(trial.clock.now_ms() - asked_ms),
                        ..reply
                    }
                });
                reply_or_gap(trial, delivery, reply);
            }
            Err(error) => trial.fail(error),
        };
    if trial.target.has_virtual_time() {
        // Blocking the trial's only thread holds its virtual clock still.
        return finish(trial, fetch());
    }
    let trial = trial.clone();
    tokio::spawn(async move {
        let fetched = tokio::task::spawn_blocking(fetch).await;
        finish(&trial, fetched.unwrap_or_else(|_| Err(anyhow!("a live call panicked"))));
    });
}
