//! The host's side of `wit/`, and conversions to and from the core's types.

use anyhow::{Context, Result, ensure};
use bulwark_common::http::{Effect, Head, HeadError, Headers, Request};
use bulwark_core::Target;
use bulwark_core::route::RoutedRequest;
use wasmtime::component::{ComponentType, Lower};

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
    wasmtime::component::bindgen!({
        path: ["../../wit", "../../wit/direct"],
        world: "bulwark:direct/agent",
        imports: { default: async },
        exports: { default: async },
        with: { "bulwark:plugin/types": super::layer::bulwark::plugin::types },
    });
}

pub use agent::bulwark::direct::http as direct_http;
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
        Self { status: head.status, headers: head.headers.into_fields() }
    }
}

impl types::Head {
    /// Validates and converts a head that a plugin made.
    pub fn validate(self) -> Result<Head, HeadError> {
        Head::new(self.status, self.headers)
    }
}

/// A `request` that borrows its parts, so that they are copied once, straight into the guest.
#[derive(ComponentType, Lower)]
#[component(record)]
pub struct RequestView<'a> {
    service: &'a str,
    method: &'a str,
    path: &'a str,
    headers: &'a [(String, String)],
    body: &'a [u8],
}

/// A `route` that borrows its parts.
#[derive(ComponentType, Lower)]
#[component(record)]
pub struct RouteView<'a> {
    endpoint: &'a str,
    effect: types::Effect,
    params: &'a [(String, String)],
}

pub fn views<'a>(target: &'a Target, routed: &'a RoutedRequest) -> (RequestView<'a>, RouteView<'a>) {
    let (Request { method, path, headers, body }, endpoint) =
        (&routed.request, &target.endpoints[routed.endpoint]);
    let service = &target.services[routed.service].name;
    (
        RequestView { service, method, path, headers: headers.fields(), body },
        RouteView { endpoint: &endpoint.name, effect: endpoint.effect.into(), params: &routed.params },
    )
}

/// Copies a request for a concurrent call, which must own its parameters.
pub fn to_guest(target: &Target, routed: &RoutedRequest) -> (types::Request, types::Route) {
    let (request, endpoint) = (&routed.request, &target.endpoints[routed.endpoint]);
    let request = types::Request {
        service: target.services[routed.service].name.clone(),
        method: request.method.clone(),
        path: request.path.clone(),
        headers: request.headers.fields().into(),
        body: request.body.to_vec(),
    };
    let (effect, params) = (endpoint.effect.into(), routed.params.clone());
    (request, types::Route { endpoint: endpoint.name.clone(), effect, params })
}

/// Validates and converts a request that a plugin made. Returns it after the index of its service.
pub fn from_guest(target: &Target, request: types::Request) -> Result<(usize, Request)> {
    let types::Request { service: name, method, path, headers, body } = request;
    let service = target.services.iter().position(|service| service.name == name);
    let service =
        service.with_context(|| format!("a request to {name:?}, which is not a service of the target"))?;
    let is_path = path.starts_with('/') && path.parse::<http::uri::PathAndQuery>().is_ok();
    ensure!(is_path && method.parse::<http::Method>().is_ok(), "a request with an invalid method or path");
    Ok((service, Request { method, path, headers: Headers::new(headers)?, body: body.into() }))
}
