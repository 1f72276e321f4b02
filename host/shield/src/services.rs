//! The real services. A request goes to its service's `url`, whatever host it named.

use std::sync::Arc;

use anyhow::Result;
use bulwark_common::limits::MAX_CONNECTIONS;
use bulwark_core::Target;
use bulwark_http::client::{HttpClient, RequestBody, TransportError};
use bulwark_http::relay;
use http::{Request, Response};
use hyper::body::Incoming;

pub struct RealServices {
    pub target: Arc<Target>,
    /// The scheme, host and port of each service.
    pub origins: Vec<String>,
    pub log: fn(&str),
    upstream: HttpClient,
}

impl RealServices {
    pub fn new(target: Arc<Target>, log: fn(&str)) -> Result<Self> {
        let origins =
            target.services.iter().map(|service| service.url.origin().ascii_serialization()).collect();
        Ok(Self { target, origins, upstream: HttpClient::pooled(MAX_CONNECTIONS)?, log })
    }

    pub async fn send(
        &self,
        service: usize,
        request: Request<RequestBody>,
    ) -> Result<Response<Incoming>, TransportError> {
        relay::send(&self.upstream, request)
            .await
            .inspect_err(|cause| self.log_unreachable(service, &cause.cause))
    }

    pub fn log_unreachable(&self, service: usize, cause: &str) {
        (self.log)(&format!("cannot reach the service `{}`: {cause}", self.target.services[service].name));
    }
}
