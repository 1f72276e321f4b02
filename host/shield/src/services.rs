//! The real services. A request goes to its service's `url`, whatever host it named.

use std::sync::Arc;

use anyhow::Result;
use bulwark_common::limits::MAX_CONNECTIONS;
use bulwark_core::Target;
use bulwark_http::relay;
use bulwark_http::upstream::{Body, Silence, Upstream};
use http::{Request, Response};
use hyper::body::Incoming;

pub struct Services {
    pub target: Arc<Target>,
    /// The scheme, host and port of each service.
    pub origins: Vec<String>,
    pub tell: fn(&str),
    upstream: Upstream,
}

impl Services {
    pub fn new(target: Arc<Target>, tell: fn(&str)) -> Result<Self> {
        let origins =
            target.services.iter().map(|service| service.url.origin().ascii_serialization()).collect();
        Ok(Self { target, origins, upstream: Upstream::keeping(MAX_CONNECTIONS)?, tell })
    }

    pub async fn send(&self, service: usize, request: Request<Body>) -> Result<Response<Incoming>, Silence> {
        relay::send(&self.upstream, request).await.inspect_err(|cause| self.report(service, &cause.cause))
    }

    pub fn report(&self, service: usize, cause: &str) {
        (self.tell)(&format!("cannot reach the service `{}`: {cause}", self.target.services[service].name));
    }
}
