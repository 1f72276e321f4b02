//! Matches a write that a fix forwards to the agent's own request. A fix may keep waiting after the agent
//! hangs up, and `idempotency`, later in the stack, must still learn that the agent never got the reply.

use std::sync::Arc;

use bulwark_core::route::RoutedRequest;

use crate::message::HangUp;

struct OpenWrite {
    routed: Arc<RoutedRequest>,
    agent: HangUp,
    times_forwarded: u32,
}

/// The writes that one fix is handling, the oldest first.
#[derive(Default)]
pub struct OpenWrites(Vec<OpenWrite>);

impl OpenWrites {
    pub fn open(&mut self, routed: Arc<RoutedRequest>, agent: HangUp) {
        self.0.push(OpenWrite { routed, agent, times_forwarded: 0 });
    }

    pub fn close(&mut self, routed: &Arc<RoutedRequest>) {
        self.0.retain(|write| !Arc::ptr_eq(&write.routed, routed));
    }

    /// Returns the agent's hang-up signal for the write that `sent` forwards. The plugin contract has no call
    /// ids, so this picks the endpoint's open write that is most like `sent`, and was forwarded least often.
    pub fn agent_hang_up_for(&mut self, sent: &RoutedRequest) -> Option<HangUp> {
        let candidates = self.0.iter_mut().filter(|write| write.routed.endpoint == sent.endpoint);
        let write = candidates.min_by_key(|write| {
            let (given, sent) = (&write.routed.request, &sent.request);
            (given.path != sent.path, given.body != sent.body, write.times_forwarded)
        })?;
        write.times_forwarded += 1;
        Some(write.agent.clone())
    }
}
