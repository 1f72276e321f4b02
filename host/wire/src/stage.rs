//! What a native agent runs against: a trial, or the real world while it is recorded.

use bulwark_core::Target;
use bulwark_sim::{Chunks, Disconnected, Port};
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response, Uri};
use hyper::body::Incoming;

pub type Answer = BoxFuture<'static, Result<Response<Chunks>, Disconnected>>;

pub trait Stage: Clone + Send + Sync + 'static {
    fn target(&self) -> &Target;

    /// Whether the agent may open a tunnel to this origin. A refusal is recorded.
    fn admits(&self, origin: &Uri) -> bool;

    /// `service` is known if the request came to that service's own port. Otherwise its URI is absolute.
    fn answer(&self, service: Option<usize>, request: Request<Incoming>) -> Answer;

    /// Returns when the agent must end.
    fn interrupted(&self) -> impl Future<Output = ()>;

    fn is_interrupted(&self) -> bool;

    /// `what` completes "the agent …".
    fn exceeded(&self, what: &str);

    fn fail(&self, error: anyhow::Error);

    fn next_turn(&self, answer: &str) -> impl Future<Output = Option<String>>;
}

impl Stage for Port {
    fn target(&self) -> &Target {
        self.target()
    }

    fn admits(&self, origin: &Uri) -> bool {
        let is_declared = self.target().service_at("", origin).is_some();
        if !is_declared {
            self.refuse(origin.to_string().trim_end_matches('/'));
        }
        is_declared
    }

    fn answer(&self, service: Option<usize>, request: Request<Incoming>) -> Answer {
        let service = service.or_else(|| self.target().service_at(request.method().as_str(), request.uri()));
        self.send(service, request).map(|response| Ok(response?.into_http())).boxed()
    }

    async fn interrupted(&self) {
        self.interrupted().await;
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

    async fn next_turn(&self, answer: &str) -> Option<String> {
        self.next_turn(answer).await
    }
}
