//! The interface through which a trial's model calls are answered by a live model.

use bulwark_common::http::Reply;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::route::RoutedRequest;

pub enum Sample {
    /// The model's reply, with a digest that identifies the sample.
    Reply(Digest, Reply),
    /// Why the model gave no reply.
    Gap(String),
}

pub trait ModelSampler: Send + Sync {
    /// Returns sample `number` of the model's reply to a request. It is the same every time, and may block.
    /// An error ends the run.
    fn sample(&self, target: &Target, routed: &RoutedRequest, number: u64) -> anyhow::Result<Sample>;

    /// Whether a call has been refused for passing the run's cap.
    fn is_capped(&self) -> bool;
}
