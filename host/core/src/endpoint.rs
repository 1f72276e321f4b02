//! The services that an agent calls, and their endpoints.

use std::sync::Arc;

use bulwark_common::http::Effect;
use bulwark_common::source::Origin;
use bulwark_common::text::slug;
use bulwark_protocols::model::Api;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::cassette::Cassette;
use crate::live::LiveModelConfig;
use crate::matching::RequestMatcher;
use crate::reply::EndpointReply;
use crate::route::Route;

#[derive(Clone)]
pub struct BackendConfig {
    /// The component's file, or the name of a built-in backend.
    pub component: String,
    pub is_built_in: bool,
    pub config: Value,
    pub origin: Origin,
}

#[derive(Clone)]
pub struct Service {
    pub name: String,
    pub url: url::Url,
    pub env: Option<String>,
    pub backend: Option<BackendConfig>,
    pub cassette: Option<Cassette>,
    /// The file or folder that the cassette was loaded from.
    pub cassette_path: Option<String>,
    pub matcher: Arc<RequestMatcher>,
    /// Whether its recordings are learned from, and not only replayed.
    pub simulate: bool,
    /// The live model that answers in this run.
    pub live: Option<LiveModelConfig>,
    /// The live model that takes a simulated one's place if the user asks for that.
    pub live_on_request: Option<LiveModelConfig>,
    /// Routes that are no part of a trial, such as those of telemetry.
    pub ignored: Vec<Route>,
}

/// Tools that are not HTTP. They reach a trial as requests to a host that can never resolve.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Tools {
    /// A stdio server behind `bulwark mcp`.
    Mcp,
    Functions,
}

impl Tools {
    /// The environment variable that tells the wrappers of function tools how to reach Bulwark.
    pub const VARIABLE: &str = "BULWARK_TOOLS";
    pub const MCP_DOMAIN: &str = ".mcp.invalid";
    pub const FUNCTIONS_HOST: &str = "functions.invalid";

    pub fn host(self, service: &str) -> String {
        match self {
            Self::Mcp => format!("{}{}", slug(service), Self::MCP_DOMAIN),
            Self::Functions => Self::FUNCTIONS_HOST.into(),
        }
    }
}

impl Service {
    /// Whether the service stands for [`Tools`] that are not HTTP.
    pub fn is_tools(&self) -> bool {
        let host = self.url.host_str().unwrap_or_default();
        host == Tools::FUNCTIONS_HOST || host.ends_with(Tools::MCP_DOMAIN)
    }

    /// The URL's path, with no slash at its end.
    pub fn base_path(&self) -> &str {
        self.url.path().trim_end_matches('/')
    }

    /// The base URL that an agent is given, when the service is reached at `origin`.
    pub fn base_url(&self, origin: &str) -> String {
        format!("{origin}{}", if self.base_path().is_empty() { "" } else { self.url.path() })
    }
}

#[derive(Clone)]
pub struct Endpoint {
    pub name: String,
    /// An index into the target's services.
    pub service: usize,
    pub route: Route,
    /// Fields that a request's body must hold. Null if any body will do.
    pub body: Value,
    pub api: Option<Api>,
    pub effect: Effect,
    pub latency_ms: u64,
    /// The header by which the service recognises a repeated request, in lower case.
    pub idempotency_header: Option<String>,
    pub reply: Option<EndpointReply>,
}
