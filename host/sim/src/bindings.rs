//! The host's side of `wit/`, and conversions to and from the core's types.

use bulwark_common::http::{Effect, Head, Headers, Request};
use bulwark_core::Target;
use bulwark_core::route::RoutedRequest;

pub mod layer {
    wasmtime::component::bindgen!({
        path: "../../wit",
        world: "layer",
        imports: { default: trappable },
        exports: { default: async },
        with: {
            "bulwark:plugin/chain.caller": crate::layer::Caller,
            "bulwark:plugin/chain.chunks": crate::layer::SharedChunks,
        },
    });
}

pub mod backend {
    wasmtime::component::bindgen!({
        path: "../../wit",
        world: "backend",
        imports: { default: trappable },
        exports: { default: async },
        with: {
            "bulwark:plugin/types": super::layer::bulwark::plugin::types,
            "bulwark:plugin/trial": super::layer::bulwark::plugin::trial,
        },
    });
}

pub mod agent {
    wasmtime::component::bindgen!({ path: "../../wit", world: "agent", exports: { default: async } });
}

pub use backend::exports::bulwark::plugin::service;
pub use layer::bulwark::plugin::{chain, control, expression, trial, types};
pub use layer::exports::bulwark::plugin::middleware;

impl From<Effect> for types::Effect {
    fn from(effect: Effect) -> Self {
        match effect {
            Effect::Read => Self::Read,
            Effect::Write => Self::Write,
            Effect::Model => Self::Model,
        }
    }
}

impl From<Head> for types::Head {
    fn from(head: Head) -> Self {
        Self { status: head.status, headers: head.headers.fields().into() }
    }
}

impl TryFrom<types::Head> for Head {
    type Error = String;

    fn try_from(head: types::Head) -> Result<Self, String> {
        Self::new(head.status, head.headers)
    }
}

pub fn to_guest(target: &Target, routed: &RoutedRequest) -> (types::Request, types::Route) {
    let (request, endpoint) = (&routed.request, &target.endpoints[routed.endpoint]);
    let request = types::Request {
        service: target.services[request.service].name.clone(),
        method: request.method.clone(),
        path: request.path.clone(),
        headers: request.headers.fields().into(),
        body: request.body.to_vec(),
    };
    (
        request,
        types::Route {
            endpoint: endpoint.name.clone(),
            effect: endpoint.effect.into(),
            params: routed.params.clone(),
        },
    )
}

/// Validates and converts a request that a plugin made. The error completes "it sent …".
pub fn from_guest(target: &Target, request: types::Request) -> Result<Request, String> {
    let service = target.services.iter().position(|service| service.name == request.service);
    let service = service
        .ok_or_else(|| format!("a request to {:?}, which is not a service of the target", request.service))?;
    let path_is_valid =
        request.path.starts_with('/') && request.path.parse::<http::uri::PathAndQuery>().is_ok();
    if !path_is_valid || request.method.parse::<http::Method>().is_err() {
        return Err("a request with an invalid method or path".into());
    }
    let headers = Headers::new(request.headers)?;
    Ok(Request { service, method: request.method, path: request.path, headers, body: request.body.into() })
}
