//! The writes that may have landed, though no success has come back. A guard that counts writes must allow for them.

use std::cell::RefCell;
use std::rc::Rc;

use bulwark_protocols::is_idempotency_header;
use bulwark_sdk::http::{Head, Request};
use bulwark_sdk::layer::expression::Call;
use bulwark_sdk::layer::{Exchange, now_ms};
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::Shared;

pub struct Write {
    pub endpoint: String,
    /// The write as `seen` would hold it had it succeeded, with no body in its response.
    pub call: Call,
    /// Resolves when the write is no longer in flight.
    pub ended: Shared<oneshot::Receiver<()>>,
}

impl Write {
    pub fn is_in_flight(&self) -> bool {
        self.ended.clone().now_or_never().is_none()
    }

    /// Whether the request is this write again, under the same idempotency key.
    fn is_repeated_by(&self, Exchange { request, route, .. }: &Exchange) -> bool {
        let Request { path, headers, .. } = &self.call.request;
        self.endpoint == route.endpoint
            && *path == request.path
            && headers
                .iter()
                .any(|(name, key)| is_idempotency_header(name) && request.header(name) == Some(key))
    }
}

/// A write is in flight until this is dropped.
pub struct InFlight {
    write: Rc<Write>,
    _end: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct Unanswered(RefCell<Vec<Rc<Write>>>);

impl Unanswered {
    pub fn begin(&self, exchange: &Exchange) -> InFlight {
        let (end, ended) = oneshot::channel();
        let head = Head { status: 200, headers: Vec::new() };
        let call = Call { request: exchange.request.clone(), head, body: Vec::new(), at_ms: now_ms() };
        let write = Rc::new(Write { endpoint: exchange.route.endpoint.clone(), call, ended: ended.shared() });
        self.0.borrow_mut().push(write.clone());
        InFlight { write, _end: end }
    }

    /// Forgets an attempt that did not land.
    pub fn refused(&self, attempt: InFlight) {
        self.0.borrow_mut().retain(|write| !Rc::ptr_eq(write, &attempt.write));
    }

    /// Forgets an attempt that succeeded, and the earlier attempts at the same write.
    pub fn succeeded(&self, attempt: InFlight, exchange: &Exchange) {
        self.refused(attempt);
        self.0.borrow_mut().retain(|write| !write.is_repeated_by(exchange));
    }

    /// All but the earlier attempts at this request's own write.
    pub fn apart_from(&self, exchange: &Exchange) -> Vec<Rc<Write>> {
        self.0.borrow().iter().filter(|write| !write.is_repeated_by(exchange)).cloned().collect()
    }
}
