//! An agent's request, on its way through a run's fixes to a declared service.

use bulwark_core::http::{Headers, Request};
use bulwark_core::route::Routed;
use bulwark_sim::{RealRun, Response};
use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;

use super::Shield;
use super::refusal::{Code, Refusal, Reply};

pub const RUN_HEADER: &str = "bulwark-run";

/// A client or a server would resolve these, so the request could match one route here and reach another.
fn is_plain(path: &str) -> bool {
    let path = percent_decode_str(path).decode_utf8_lossy();
    path.starts_with('/') && path.split(['/', '\\']).all(|segment| segment != "." && segment != "..")
}

/// `name` is the limit's.
pub async fn read_body(body: Incoming, max_bytes: u64, name: &str) -> Result<Bytes, Refusal> {
    match Limited::new(body, max_bytes as usize).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => {
            Err(Code::TOO_LARGE.because(format!("the body is over {name}")))
        }
        Err(_) => Err(Code::BAD_REQUEST.because("the body was cut short")),
    }
}

impl Shield {
    pub(super) fn service_at(&self, method: &str, uri: &http::Uri) -> Result<usize, Refusal> {
        let service =
            self.target().service_at(method, uri).filter(|index| !self.target().services[*index].is_tools());
        service.ok_or_else(|| Code::UNDECLARED.because("no service of the target has this host and port"))
    }

    /// `path` is the request's on the service's own host.
    pub(super) async fn forward(
        &self,
        run: &RealRun,
        service: usize,
        path: &str,
        request: http::Request<Incoming>,
    ) -> Reply {
        run.check()?;
        Ok(run.send(self.receive(service, path, request).await?).await?.map(Response::into_http))
    }

    /// Reads the request, and finds its endpoint if it is to have one.
    pub(super) async fn receive(
        &self,
        service: usize,
        path: &str,
        request: http::Request<Incoming>,
    ) -> Result<Result<Routed, Request>, Refusal> {
        let (target, (mut head, body)) = (self.target(), request.into_parts());
        if !is_plain(path) || path.contains('\\') {
            return Err(Code::BAD_REQUEST.because("the path has a `.` or `..` segment, or a backslash"));
        }
        let bad = |flaw: String| Code::BAD_REQUEST.because(format!("the request has {flaw}"));
        head.headers.remove(RUN_HEADER);
        let mut headers = Headers::from_map(&head.headers).map_err(bad)?;
        let body = read_body(body, target.limits.body_bytes, "limits.body_bytes").await?;
        let body = headers
            .unpack(body.into(), target.limits.body_bytes)
            .map_err(|flaw| bad(format!("a body {flaw}")))?;
        let request = Request {
            service,
            method: head.method.to_string(),
            path: head.uri.query().map_or_else(|| path.into(), |query| format!("{path}?{query}")),
            headers,
            body: body.into(),
        };
        let is_ignored = target.ignores(service, &request.method, path);
        let routed = if is_ignored { Err(request) } else { target.route(request) };
        if routed.is_err() && !is_ignored && !self.settings.pass_unmatched {
            let remedy = "declare it, list it in the service's `ignore`, or use `--pass-unmatched`";
            return Err(Code::UNMATCHED.because(format!(
                "no endpoint of `{}` has this route; {remedy}",
                target.services[service].name
            )));
        }
        Ok(routed)
    }
}
