//! What answers the requests that come to a proxy.

use bulwark_common::http::{Chunks, Disconnected};
use bulwark_common::limits::MAX_CONNECTIONS;
use futures::future::{BoxFuture, ready};
use futures::{FutureExt, StreamExt};
use http::{Request, Response, StatusCode, Uri};
use hyper::body::Incoming;

pub type ResponseFuture = BoxFuture<'static, Result<Response<Chunks>, Disconnected>>;

/// Handles the requests that reach the proxy. A trial, the recorder and shield each implement it.
pub trait ProxyHandler: Clone + Send + Sync + 'static {
    /// The most connections that one listener holds at once.
    const MAX_CONNECTIONS: usize = MAX_CONNECTIONS;
    /// Whether this is a server, which has its own routes on the proxy port and survives a failed `accept`.
    const IS_SERVER: bool = false;

    /// Returns the response that refuses a tunnel to this origin, or `None` if the agent may open it.
    fn refuse_tunnel(&self, origin: &Uri) -> Option<ResponseFuture>;

    /// Handles a request. `service` is set if it came to a service's own port, and not to the proxy port.
    fn answer(&self, service: Option<usize>, request: Request<Incoming>) -> ResponseFuture;

    fn is_interrupted(&self) -> bool;

    /// Reports that the agent passed a limit. `what` completes "the agent …".
    fn exceeded(&self, what: &str);

    fn fail(&self, error: anyhow::Error);
}

pub fn empty_response(status: StatusCode) -> ResponseFuture {
    let mut response = Response::new(futures::stream::empty().boxed());
    *response.status_mut() = status;
    if !status.is_success() {
        response.headers_mut().insert(http::header::CONTENT_LENGTH, 0.into());
    }
    ready(Ok(response)).boxed()
}

pub fn whole(status: u16, body: String) -> Response<Chunks> {
    let response = Response::builder().status(status).header(http::header::CONTENT_LENGTH, body.len());
    response.body(futures::stream::iter([Ok(body.into())]).boxed()).expect("a valid response")
}
