//! Access control: checks each request's Host, Origin, token and size, and sets security headers.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bulwark_common::InputError;
use bulwark_common::limits::MAX_API_REQUEST_BYTES;
use bulwark_common::seed::Digest;
use bulwark_report::web;

use crate::app::AppState;
use crate::error::{ApiError, ApiResult, ErrorCode};
use crate::{DashboardOptions, TOKEN_VARIABLE};

/// Refuses to start without a token if other machines could reach the dashboard.
pub fn check_exposure(options: &DashboardOptions) -> Result<(), InputError> {
    let exposed = match options.origins.first() {
        _ if options.token.is_some() => return Ok(()),
        _ if !options.address.ip().is_loopback() => options.address.ip().to_string(),
        Some(origin) if !options.is_public => origin.clone(),
        _ => return Ok(()),
    };
    let message = format!("{exposed} is beyond loopback, so the dashboard needs a token there");
    Err(InputError::new(message).hint(format!("set {TOKEN_VARIABLE} to a secret")))
}

fn header_text(request: &Request, name: impl header::AsHeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Whether `host` is localhost, an `--origin` or an IP address. Any IP is safe: DNS rebinding needs a name.
fn is_own_host(options: &DashboardOptions, host: &str) -> bool {
    let is_local = |authority: Authority| {
        authority.host().eq_ignore_ascii_case("localhost")
            || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    let is_proxy =
        |origin: &String| origin.split_once("://").is_some_and(|(_, own)| own.eq_ignore_ascii_case(host));
    !host.contains('@') && (host.parse().is_ok_and(is_local) || options.origins.iter().any(is_proxy))
}

fn check(options: &DashboardOptions, request: &Request) -> ApiResult<()> {
    let Some(host) = header_text(request, header::HOST).filter(|host| is_own_host(options, host)) else {
        let message = "this Host is not the dashboard's; name a proxy's with `--origin`";
        return Err(ErrorCode::FOREIGN_HOST.error(message));
    };
    let is_api = request.uri().path() != "/";
    let is_foreign = match header_text(request, header::ORIGIN) {
        Some(origin) => {
            origin.strip_prefix("http://") != Some(host)
                && options.origins.iter().chain(&options.cors).all(|own| own != origin)
        }
        // Browsers send no Origin for an image or a link on another site, so check Sec-Fetch-Site.
        None => is_api && matches!(header_text(request, "sec-fetch-site"), Some("cross-site" | "same-site")),
    };
    if is_foreign {
        let message = "a page of another site cannot call the dashboard, unless `--cors` names it";
        return Err(ErrorCode::FOREIGN_ORIGIN.error(message));
    }
    let sent = header_text(request, header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
    // Compare hashes, so that the time taken does not reveal the token.
    let is_wrong =
        options.token.as_ref().is_some_and(|token| sent.map(Digest::of) != Some(Digest::of(token)));
    if is_api && request.method() != Method::OPTIONS && is_wrong {
        let message = "send the dashboard's token as `Authorization: Bearer TOKEN`";
        return Err(ErrorCode::UNAUTHORIZED.error(message));
    }
    let length = header_text(request, header::CONTENT_LENGTH).and_then(|length| length.parse().ok());
    if length > Some(MAX_API_REQUEST_BYTES) { Err(too_large()) } else { Ok(()) }
}

pub fn too_large() -> ApiError {
    ErrorCode::TOO_LARGE.error(format!("a request's body is at most {MAX_API_REQUEST_BYTES} bytes"))
}

pub async fn check_access(State(app): AppState, request: Request, next: Next) -> Response {
    let cors_origin = header_text(&request, header::ORIGIN)
        .and_then(|origin| app.options.cors.iter().find(|known| *known == origin));
    let mut response = match check(&app.options, &request) {
        Err(refusal) => refusal.into_response(),
        Ok(()) if request.method() == Method::OPTIONS => StatusCode::NO_CONTENT.into_response(),
        Ok(()) => next.run(request).await,
    };
    let policy = format!("{}; frame-ancestors 'none'", *web::CONTENT_SECURITY_POLICY);
    let mut headers = vec![
        ("content-security-policy", policy.as_str()),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "same-origin"),
        ("cache-control", "no-store"),
        // Stops nginx from buffering event streams.
        ("x-accel-buffering", "no"),
    ];
    if let Some(origin) = cors_origin {
        headers.push(("access-control-allow-origin", origin));
        headers.push(("access-control-allow-headers", "authorization, content-type, last-event-id"));
    }
    for (name, value) in headers {
        if let Ok(value) = HeaderValue::from_str(value) {
            response.headers_mut().insert(name, value);
        }
    }
    response
}

#[cfg(test)]
mod tests {
    use axum::body::Body;

    use super::*;

    const HOST: (&str, &str) = ("host", "localhost:7777");

    /// Returns the code with which a request is refused, or "allowed".
    fn outcome(options: &DashboardOptions, route: &str, headers: &[(&str, &str)]) -> &'static str {
        let (method, path) = route.split_once(' ').unwrap();
        let mut request = Request::builder().method(method).uri(path);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        check(options, &request.body(Body::empty()).unwrap())
            .map_or_else(|error| error.code.1, |()| "allowed")
    }

    fn behind_a_proxy() -> DashboardOptions {
        DashboardOptions { origins: vec!["https://proxy.example".into()], ..DashboardOptions::local() }
    }

    #[test]
    fn a_host_is_localhost_an_address_or_a_proxy() {
        let of = |host| outcome(&behind_a_proxy(), "GET /", &[("host", host)]);
        assert_eq!(["LocalHost:7777", "127.0.0.1", "[::1]:7777", "Proxy.example"].map(of), ["allowed"; 4]);
        assert_eq!(["other.example", "localhost.example", "ann@localhost", ""].map(of), ["foreign_host"; 4]);
        assert_eq!(outcome(&behind_a_proxy(), "GET /", &[]), "foreign_host");
    }

    #[test]
    fn only_its_own_pages_and_those_of_named_sites_call_the_api() {
        let options = DashboardOptions { cors: vec!["https://app.example".into()], ..behind_a_proxy() };
        let of = |origin| outcome(&options, "POST /api/runs", &[HOST, ("origin", origin)]);
        assert_eq!(
            ["http://localhost:7777", "https://proxy.example", "https://app.example"].map(of),
            ["allowed"; 3]
        );
        assert_eq!(["http://localhost:8888", "https://other.example", "null"].map(of), ["foreign_origin"; 3]);
        let linked = |route| outcome(&options, route, &[HOST, ("sec-fetch-site", "cross-site")]);
        assert_eq!(["GET /", "GET /api/runs"].map(linked), ["allowed", "foreign_origin"]);
    }

    #[test]
    fn the_api_needs_the_token_but_the_page_and_a_preflight_do_not() {
        let options = DashboardOptions { token: Some("open".into()), ..DashboardOptions::local() };
        let with = |value| outcome(&options, "GET /api/runs", &[HOST, ("authorization", value)]);
        assert_eq!(
            ["Bearer open", "Bearer shut", "open"].map(with),
            ["allowed", "unauthorized", "unauthorized"]
        );
        let without = |route| outcome(&options, route, &[HOST]);
        assert_eq!(
            ["GET /", "OPTIONS /api/runs", "GET /api/runs"].map(without),
            ["allowed", "allowed", "unauthorized"]
        );
    }

    #[test]
    fn a_body_may_be_as_long_as_the_limit() {
        let of = |length: usize| {
            outcome(
                &DashboardOptions::local(),
                "POST /api/runs",
                &[HOST, ("content-length", &length.to_string())],
            )
        };
        assert_eq!([MAX_API_REQUEST_BYTES, MAX_API_REQUEST_BYTES + 1].map(of), ["allowed", "too_large"]);
    }

    #[test]
    fn a_dashboard_that_others_can_reach_needs_a_token() {
        let everywhere =
            || DashboardOptions { address: ([0, 0, 0, 0], 0).into(), ..DashboardOptions::local() };
        let starts = |options| check_exposure(&options).is_ok();
        assert!(starts(DashboardOptions::local()));
        assert!(!starts(behind_a_proxy()));
        assert!(starts(DashboardOptions { is_public: true, ..behind_a_proxy() }));
        assert!(!starts(DashboardOptions { is_public: true, ..everywhere() }));
        assert!(starts(DashboardOptions { token: Some("open".into()), ..everywhere() }));
    }
}
