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

/// Handles the requests that reach the proxy. A trial, the recorder and shield each implement it.
pub trait Gateway: Clone + Send + Sync + 'static {
    /// The most connections that one listener holds at once.
    const MAX_CONNECTIONS: usize = MAX_CONNECTIONS;
    /// Whether this is a server, which has its own routes on the proxy port and survives a failed `accept`.
    const IS_SERVER: bool = false;

    /// Returns the response that refuses a tunnel to this origin, or `None` if the agent may open it.
    fn refuse_tunnel(&self, origin: &Uri) -> Option<Answer>;

    /// Handles a request. `service` is set if it came to a service's own port, and not to the proxy port.
    fn answer(&self, service: Option<usize>, request: Request<Incoming>) -> Answer;

    fn is_interrupted(&self) -> bool;

    /// Reports that the agent passed a limit. `what` completes "the agent …".
    fn exceeded(&self, what: &str);

    fn fail(&self, error: anyhow::Error);
}

/// A handler whose agent Bulwark starts and supervises: a trial or a recording.
pub trait Stage: Gateway {
    fn target(&self) -> &Target;

    /// Waits until the agent must end.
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
