//! Ties a write that a fix sends on to the agent's request behind it. A fix may go on waiting after the agent has hung
//! up, and `idempotency`, further on, must still learn that the agent never got the reply.

use std::sync::Arc;

use bulwark_core::route::Routed;

use crate::message::HangUp;

struct OpenWrite {
    routed: Arc<Routed>,
    agent: HangUp,
    times_sent_on: u32,
}

/// The writes that one fix is handling, the oldest first.
#[derive(Default)]
pub struct OpenWrites(Vec<OpenWrite>);

impl OpenWrites {
    pub fn open(&mut self, routed: Arc<Routed>, agent: HangUp) {
        self.0.push(OpenWrite { routed, agent, times_sent_on: 0 });
    }

    pub fn close(&mut self, routed: &Arc<Routed>) {
        self.0.retain(|write| !Arc::ptr_eq(&write.routed, routed));
    }

    /// The agent's end of the write that `sent` passes on. The plugin contract does not name it, so it is the one to
    /// that endpoint that is most like `sent`, and has been sent on the least.
    pub fn agent_behind(&mut self, sent: &Routed) -> Option<HangUp> {
        let candidates = self.0.iter_mut().filter(|write| write.routed.endpoint == sent.endpoint);
        let write = candidates.min_by_key(|write| {
            let (given, sent) = (&write.routed.request, &sent.request);
            (given.path != sent.path, given.body != sent.body, write.times_sent_on)
        })?;
        write.times_sent_on += 1;
        Some(write.agent.clone())
    }
}
