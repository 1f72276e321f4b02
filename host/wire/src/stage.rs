//! What a native agent runs against: a trial, or the real world while it is recorded or shielded.

use bulwark_core::Target;
use bulwark_core::limits::MAX_CONNECTIONS;
use bulwark_sim::{Chunks, Disconnected, Port};
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response, StatusCode, Uri};
use hyper::body::Incoming;

use crate::front::bare;

pub type Answer = BoxFuture<'static, Result<Response<Chunks>, Disconnected>>;

/// What stands behind the listeners.
pub trait Gateway: Clone + Send + Sync + 'static {
    /// To one listener.
    const MAX_CONNECTIONS: usize = MAX_CONNECTIONS;
    /// A server has routes of its own on the proxy's port, and outlasts a connection that it cannot accept.
    const IS_SERVER: bool = false;

    /// What a tunnel to this origin is refused with, unless the agent may open it.
    fn refuse_tunnel(&self, origin: &Uri) -> Option<Answer>;

    /// `service` is known if the request came to that service's own port. Otherwise its URI is absolute, or a server's own route.
    fn answer(&self, service: Option<usize>, request: Request<Incoming>) -> Answer;

    fn is_interrupted(&self) -> bool;

    /// `what` completes "the agent …".
    fn exceeded(&self, what: &str);

    fn fail(&self, error: anyhow::Error);
}

/// A gateway whose agent Bulwark supervises.
pub trait Stage: Gateway {
    fn target(&self) -> &Target;

    /// Returns when the agent must end.
    fn interrupted(&self) -> impl Future<Output = ()>;

    fn next_turn(&self, answer: &str) -> impl Future<Output = Option<String>>;
}

impl Gateway for Port {
    fn refuse_tunnel(&self, origin: &Uri) -> Option<Answer> {
        self.target().service_at("", origin).is_none().then(|| {
            self.refuse(origin.to_string().trim_end_matches('/'));
            bare(StatusCode::FORBIDDEN)
        })
    }

    fn answer(&self, service: Option<usize>, request: Request<Incoming>) -> Answer {
        let service = service.or_else(|| self.target().service_at(request.method().as_str(), request.uri()));
        self.send(service, request).map(|response| Ok(response?.into_http())).boxed()
    }

    fn is_interrupted(&self) -> bool {
        self.is_interrupted()
    }

    fn exceeded(&self, what: &str) {
        self.exceeded(what);
    }

    fn fail(&self, error: anyhow::Error) {
        self.fail(error);
    }
}

impl Stage for Port {
    fn target(&self) -> &Target {
        self.target()
    }

    async fn interrupted(&self) {
        self.interrupted().await;
    }

    async fn next_turn(&self, answer: &str) -> Option<String> {
        self.next_turn(answer).await
    }
}
