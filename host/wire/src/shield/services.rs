//! The real services. A request goes to its service's `url`, whatever host it named.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bulwark_core::Target;
use bulwark_core::http::{Head, Request};
use bulwark_core::limits::MAX_CONNECTIONS;
use bulwark_sim::{Disconnected, Outside, Response};
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};

use crate::upstream::Upstream;

/// A body of known length that is in by then goes on in one piece, which costs the fixes less.
const WHOLE_BODY_WAIT: Duration = Duration::from_millis(1);

pub struct Services {
    target: Arc<Target>,
    origins: Arc<[String]>,
    upstream: Upstream,
    tell: fn(&str),
}

impl Services {
    pub fn new(target: Arc<Target>, tell: fn(&str)) -> Result<Self> {
        let origins =
            target.services.iter().map(|service| service.url.origin().ascii_serialization()).collect();
        Ok(Self { target, origins, upstream: Upstream::keeping(MAX_CONNECTIONS)?, tell })
    }
}

async fn relay(head: Head, mut response: reqwest::Response) -> Response {
    let first = match response.content_length() {
        Some(0) => return Response::whole(head, Bytes::new()),
        None => None,
        Some(length) => match tokio::time::timeout(WHOLE_BODY_WAIT, response.chunk()).await {
            Ok(Ok(Some(chunk))) if chunk.len() as u64 == length => return Response::whole(head, chunk),
            Ok(chunk) => chunk.map_err(|_| Disconnected).transpose(),
            Err(_) => None,
        },
    };
    let rest = stream::try_unfold(response, async |mut response| {
        Ok(response.chunk().await.map_err(|_| Disconnected)?.map(|chunk| (chunk, response)))
    });
    Response::streamed(head, stream::iter(first).chain(rest).fuse().boxed())
}

impl Outside for Services {
    fn send(&self, request: Request) -> BoxFuture<'static, Result<Response, Disconnected>> {
        let (target, origins, upstream, tell) =
            (self.target.clone(), self.origins.clone(), self.upstream.clone(), self.tell);
        let call = async move {
            match upstream.send(&origins[request.service], &request).await {
                Ok((head, response)) => Ok(relay(head, response).await),
                Err(cause) => {
                    tell(&format!(
                        "cannot reach the service `{}`: {cause}",
                        target.services[request.service].name
                    ));
                    Err(Disconnected)
                }
            }
        };
        call.boxed()
    }

    fn tell(&self, line: &str) {
        (self.tell)(line);
    }
}
