//! An agent's request, on its way through a run's fixes to a declared service.

use std::sync::Arc;

use bulwark_common::http::{Disconnected, Effect, Headers, Request};
use bulwark_core::route::RoutedRequest;
use bulwark_core::target::Layer;
use bulwark_http::relay;
use bulwark_http::relay::{BufferedBody, CloseSignal};
use bulwark_sim::ProductionRun;
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::request::Parts;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;

use crate::Shield;
use crate::originals::{OriginalCall, Originals, restore};
use crate::refusal::{RefusalCode, ShieldRefusal, ShieldReply};

pub const RUN_HEADER: &str = "bulwark-run";

/// One run of the agent: its fixes, and the calls that are with them.
pub struct ShieldRun {
    pub production: ProductionRun,
    pub originals: Arc<Originals>,
}

/// A request that shield has read, up to the body limit, and routed.
pub struct ReceivedRequest {
    service: usize,
    parts: Parts,
    payload: BufferedBody,
    pub destination: Destination,
}

impl ReceivedRequest {
    /// If the request opens a WebSocket, `until` is given its endpoints and says when to cut it.
    pub fn close_websocket_when(&mut self, until: impl FnOnce(Vec<usize>) -> BoxFuture<'static, ()>) {
        if relay::is_websocket(&self.parts.headers) {
            self.parts.extensions.insert(CloseSignal(until(self.destination.endpoints().to_vec()).shared()));
        }
    }
}

pub enum Destination {
    Endpoint(RoutedRequest),
    /// The request is for one of these endpoints, but no fix can read it. The refusal says why.
    Unreadable(Vec<usize>, ShieldRefusal),
    /// The request is on its service's `ignore` list, or matches no endpoint.
    NoEndpoint,
}

impl Destination {
    /// The endpoints that the request may be for.
    pub fn endpoints(&self) -> &[usize] {
        match self {
            Self::Endpoint(routed) => std::slice::from_ref(&routed.endpoint),
            Self::Unreadable(endpoints, _) => endpoints,
            Self::NoEndpoint => &[],
        }
    }
}

/// Whether a path is absolute with no `.` or `..`, by which it could match one route and reach another.
fn is_normalized_path(path: &str) -> bool {
    let path = percent_decode_str(path).decode_utf8_lossy();
    path.starts_with('/') && path.split(['/', '\\']).all(|segment| segment != "." && segment != "..")
}

/// Reads a body of up to `max_bytes`. `name` is what the refusal calls that limit.
pub async fn read_body(body: Incoming, max_bytes: u64, name: &str) -> Result<Bytes, ShieldRefusal> {
    match Limited::new(body, max_bytes as usize).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => {
            Err(RefusalCode::TOO_LARGE.because(format!("the body is over {name}")))
        }
        Err(_) => Err(RefusalCode::BAD_REQUEST.because("the body was cut short")),
    }
}

impl Shield {
    pub(super) fn service_at(&self, method: &str, uri: &http::Uri) -> Result<usize, ShieldRefusal> {
        let service =
            self.target().service_at(method, uri).filter(|index| !self.target().services[*index].is_tools());
        service
            .ok_or_else(|| RefusalCode::UNDECLARED.because("no service of the target has this host and port"))
    }

    /// Reads a request and finds its endpoint. `path` is the request's path on the service's own host.
    pub(super) async fn receive(
        &self,
        service: usize,
        path: &str,
        request: http::Request<Incoming>,
    ) -> Result<ReceivedRequest, ShieldRefusal> {
        let (target, (mut parts, body)) = (self.target(), request.into_parts());
        if !is_normalized_path(path) || path.contains('\\') {
            return Err(
                RefusalCode::BAD_REQUEST.because("the path has a `.` or `..` segment, or a backslash")
            );
        }
        let bad = |flaw: &str| RefusalCode::BAD_REQUEST.because(format!("the request has {flaw}"));
        let with_query = parts.uri.query().map_or_else(|| path.into(), |query| format!("{path}?{query}"));
        let uri = format!("{}{with_query}", self.services.origins[service]).parse();
        relay::remove_headers(&mut parts.headers, |name| name == RUN_HEADER);
        relay::retarget(&mut parts, uri.map_err(|_| bad("an invalid path"))?);
        let mut headers = Headers::from_map(&parts.headers).map_err(|flaw| bad(&flaw))?;
        let payload = BufferedBody::read(relay::chunks(body), target.limits.body_bytes).await;
        let payload = payload.map_err(|_| bad("a body that was cut short"))?;
        let plain = match &payload {
            _ if relay::is_websocket(&parts.headers) => {
                Err(RefusalCode::BAD_REQUEST.because("no fix can read a WebSocket"))
            }
            BufferedBody::TooLong(_) => {
                Err(RefusalCode::TOO_LARGE.because("the body is over limits.body_bytes"))
            }
            BufferedBody::Whole(body) if headers.get("content-encoding").is_none() => Ok(body.clone()),
            BufferedBody::Whole(body) => {
                match headers.decompress_body(body.to_vec(), target.limits.body_bytes) {
                    Ok(plain) if headers.get("content-encoding").is_none() => Ok(plain.into()),
                    Ok(_) => Err(bad("a body in an unknown encoding")),
                    Err(flaw) => Err(bad(&format!("a body {flaw}"))),
                }
            }
        };
        let method = parts.method.as_str();
        let destination = match plain {
            _ if target.ignores(service, method, path) => Some(Destination::NoEndpoint),
            Ok(body) => {
                let request = Request { service, method: method.into(), path: with_query, headers, body };
                target.route(request).ok().map(Destination::Endpoint)
            }
            Err(why) => {
                let endpoints: Vec<_> =
                    target.endpoints_at(service, method, path).map(|(index, _)| index).collect();
                let needs_body = |index: &usize| !target.endpoints[*index].body.is_null();
                // Only its body could show that the request is for a declared endpoint.
                if !endpoints.is_empty() && endpoints.iter().all(needs_body) && !self.settings.pass_unmatched
                {
                    return Err(why);
                }
                (!endpoints.is_empty()).then_some(Destination::Unreadable(endpoints, why))
            }
        };
        let destination = destination
            .or(self.settings.pass_unmatched.then_some(Destination::NoEndpoint))
            .ok_or_else(|| {
                let remedy = "declare it, list it in the service's `ignore`, or use `--pass-unmatched`";
                RefusalCode::UNMATCHED.because(format!(
                    "no endpoint of `{}` has this route; {remedy}",
                    target.services[service].name
                ))
            })?;
        Ok(ReceivedRequest { service, parts, payload, destination })
    }

    /// Sends a request through the fixes that can read it, and otherwise straight to its service.
    pub(super) async fn forward(
        &self,
        run: &ShieldRun,
        ReceivedRequest { service, parts, payload, destination }: ReceivedRequest,
    ) -> ShieldReply {
        let endpoints = &self.target().endpoints;
        let is_guarded =
            |index: &usize| run.production.fixes_at(*index).any(|fix| fix.spec.may_guard(&endpoints[*index]));
        let has_fixes = |index: &usize| run.production.fixes_at(*index).next().is_some();
        let body = if let BufferedBody::Whole(body) = &payload { Some(body.clone()) } else { None };
        match (destination, body) {
            (Destination::Endpoint(routed), Some(body)) if has_fixes(&routed.endpoint) => {
                let effect = endpoints[routed.endpoint].effect;
                return through_fixes(run, routed, effect, parts, body).await;
            }
            (Destination::Unreadable(candidates, why), _) if candidates.iter().any(is_guarded) => {
                return Err(why);
            }
            (Destination::Unreadable(candidates, why), _) if candidates.iter().any(has_fixes) => {
                let name = &endpoints[candidates[0]].name;
                self.log(&format!(
                    "run {}: a request to `{name}` passes its fixes unread: {why}",
                    run.production.id()
                ));
            }
            _ => {}
        }
        let services = self.services.clone();
        let call = async move {
            let response = services.send(service, relay::with_body(parts, payload)).await;
            Ok(response.map_err(|_| Disconnected)?.map(relay::chunks))
        };
        Ok(run.production.send_bypassing_fixes(call).await?)
    }
}

async fn through_fixes(
    run: &ShieldRun,
    routed: RoutedRequest,
    effect: Effect,
    parts: Parts,
    body: Bytes,
) -> ShieldReply {
    let fixes = || run.production.fixes_at(routed.endpoint).map(|fix| &fix.spec);
    let are_built_in = fixes().all(|fix| fix.component.is_none());
    let reads_streams = !are_built_in || fixes().any(|fix| fix.is_built_in("whole-stream"));
    let is_timer = |fix: &Layer| fix.is_built_in("timeout-retry");
    let is_timed = effect != Effect::Write
        && fixes().rfind(|fix| is_timer(fix) || fix.component.is_some()).is_some_and(is_timer);
    let request = routed.request.clone();
    let call = run.originals.open(OriginalCall {
        request,
        parts,
        body,
        reads_streams,
        is_timed,
        responses: Default::default(),
    });
    let response = run.production.send(routed).await;
    run.originals.close(&call);
    Ok(response?.map(|response| restore(&call, response, are_built_in)))
}
