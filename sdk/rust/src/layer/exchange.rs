use std::cell::RefCell;

use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt};

use super::event_loop::{Event, wait};
use super::response::{Answer, Response, Source};
use crate::bindings::layer::bulwark::direct::waits;
use crate::bindings::layer::bulwark::plugin::chain::{self, Caller};
use crate::http::{Request, Route};

/// One request, and whoever waits for its answer.
pub struct Exchange {
    /// The request as it reached this layer.
    pub request: Request,
    /// The endpoint that it matched.
    pub route: Route,
    caller: Caller,
    follow_ups: RefCell<Vec<LocalBoxFuture<'static, ()>>>,
}

impl Exchange {
    pub(super) fn new(request: Request, route: Route, caller: Caller) -> Self {
        Self { request, route, caller, follow_ups: RefCell::default() }
    }

    /// A recorded choice about this request. The first option should be the uneventful one.
    pub fn choose(&self, label: &str, weights: &[f64]) -> usize {
        self.caller.choose(label, weights) as usize
    }

    /// Whether a fault strikes this request. `bulwark explore` steers this draw.
    pub fn fires(&self, rate: f64) -> bool {
        self.choose(crate::trial::FIRES, &[1.0 - rate, rate]) == 1
    }

    /// Records that the layer acted on this request.
    pub fn acted(&self, what: &str) {
        super::acted(Some(&self.route.endpoint), what);
    }

    /// Returns when the caller has given up. The layer is free to carry on.
    pub async fn abandoned(&self) {
        wait(|id| waits::gone(id, &self.caller)).await;
    }

    /// Runs `work` once the answer has been sent.
    pub fn afterwards(&self, work: impl Future<Output = ()> + 'static) {
        self.follow_ups.borrow_mut().push(work.boxed_local());
    }

    pub(super) async fn conclude(self, answer: Answer) {
        if let Ok(response) = answer {
            send(&self.caller, response).await;
        }
        // Unanswered, this breaks the connection, which must not wait for the follow-ups.
        drop(self.caller);
        for work in self.follow_ups.into_inner() {
            work.await;
        }
    }
}

async fn send(caller: &Caller, Response { head, body }: Response) {
    let mut chunks = match body.0 {
        Source::Host(body) => return caller.respond(chain::Response { head, body }),
        Source::Local(chunks) => chunks,
    };
    caller.begin(&head);
    while let Some(chunk) = chunks.next().await {
        let Ok(chunk) = chunk else { return };
        let Event::Written(true) = wait(|id| waits::write(id, caller, &chunk)).await else { return };
    }
    caller.finish();
}
