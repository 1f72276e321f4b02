//! The real services. A request goes to its service's `url`, whatever host it named.

use std::sync::Arc;

use bulwark_core::Target;
use bulwark_http::client::{HttpClient, RequestBody, SendResult, TransportError};
use bulwark_http::relay;
use http::Request;

use crate::metrics::Metrics;
use crate::tool_calls::ToolCalls;

pub struct RealServices {
    pub target: Arc<Target>,
    /// The scheme, host and port of each service.
    pub origins: Vec<String>,
    pub log: fn(&str),
    pub tools: Arc<ToolCalls>,
    pub metrics: Metrics,
    client: HttpClient,
}

impl RealServices {
    pub fn new(target: Arc<Target>, client: HttpClient, log: fn(&str)) -> Self {
        let origins =
            target.services.iter().map(|service| service.url.origin().ascii_serialization()).collect();
        Self { target, origins, client, log, tools: Arc::default(), metrics: Metrics::default() }
    }

    pub async fn send(&self, service: usize, request: Request<RequestBody>) -> SendResult {
        relay::send(&self.client, request).await.inspect_err(|cause| self.log_unreachable(service, cause))
    }

    pub fn log_unreachable(&self, service: usize, cause: &TransportError) {
        let name = &self.target.services[service].name;
        (self.log)(&if cause.may_have_arrived {
            format!("the service `{name}` gave no whole reply, so the request may have taken effect: {cause}")
        } else {
            format!("cannot reach the service `{name}`: {cause}")
        });
    }
}
