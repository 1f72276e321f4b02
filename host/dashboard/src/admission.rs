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

use crate::refusal::{Code, Reply};
use crate::{Settings, Shared, TOKEN_VARIABLE};

/// Refuses to start without a token if other machines could reach the dashboard.
pub fn check_exposure(settings: &Settings) -> Result<(), InputError> {
    let exposed = match settings.origins.first() {
        _ if !settings.address.ip().is_loopback() => settings.address.ip().to_string(),
        Some(origin) if !settings.is_public => origin.clone(),
        _ => return Ok(()),
    };
    let error =
        InputError::new(format!("{exposed} is beyond loopback, so the dashboard needs a token there"));
    settings.token.as_ref().map(drop).ok_or(error.hint(format!("set {TOKEN_VARIABLE} to a secret")))
}

fn text(request: &Request, name: impl header::AsHeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Whether `host` is localhost, an `--origin` or an IP address. Any IP is safe: DNS rebinding needs a name.
fn is_own_host(settings: &Settings, host: &str) -> bool {
    let is_local = |authority: Authority| {
        authority.host().eq_ignore_ascii_case("localhost")
            || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    let is_proxy =
        |origin: &String| origin.split_once("://").is_some_and(|(_, own)| own.eq_ignore_ascii_case(host));
    !host.contains('@') && (host.parse().is_ok_and(is_local) || settings.origins.iter().any(is_proxy))
}

fn check(settings: &Settings, request: &Request) -> Reply<()> {
    let host = text(request, header::HOST).filter(|host| is_own_host(settings, host));
    let host = host.ok_or_else(|| {
        Code::FOREIGN_HOST.because("this Host is not the dashboard's; name a proxy's with `--origin`")
    })?;
    let is_api = request.uri().path() != "/";
    let is_foreign = match text(request, header::ORIGIN) {
        Some(origin) => {
            origin.strip_prefix("http://") != Some(host)
                && settings.origins.iter().chain(&settings.cors).all(|own| own != origin)
        }
        // Browsers send no Origin for an image or a link on another site, so check Sec-Fetch-Site.
        None => is_api && matches!(text(request, "sec-fetch-site"), Some("cross-site" | "same-site")),
    };
    if is_foreign {
        return Err(Code::FOREIGN_ORIGIN
            .because("a page of another site cannot call the dashboard, unless `--cors` names it"));
    }
    // Compare hashes, so that the time taken does not reveal the token.
    let shown =
        text(request, header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer ")).map(Digest::of);
    if is_api
        && request.method() != Method::OPTIONS
        && settings.token.as_ref().is_some_and(|token| shown != Some(Digest::of(token)))
    {
        return Err(Code::UNAUTHORIZED.because("send the dashboard's token as `Authorization: Bearer TOKEN`"));
    }
    if text(request, header::CONTENT_LENGTH).and_then(|length| length.parse::<usize>().ok())
        > Some(MAX_API_REQUEST_BYTES)
    {
        return Err(too_large());
    }
    Ok(())
}

pub fn too_large() -> crate::refusal::Refusal {
    Code::TOO_LARGE.because(format!("a request's body is at most {MAX_API_REQUEST_BYTES} bytes"))
}

pub async fn admit(State(app): Shared, request: Request, next: Next) -> Response {
    let guest = text(&request, header::ORIGIN)
        .and_then(|origin| app.settings.cors.iter().find(|known| *known == origin));
    let mut response = match check(&app.settings, &request) {
        Err(refusal) => refusal.into_response(),
        Ok(()) if request.method() == Method::OPTIONS => StatusCode::NO_CONTENT.into_response(),
        Ok(()) => next.run(request).await,
    };
    let policy = format!("{}; frame-ancestors 'none'", *web::POLICY);
    let always = [
        ("content-security-policy", policy.as_str()),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "same-origin"),
        ("cache-control", "no-store"),
        // Stops nginx from buffering event streams.
        ("x-accel-buffering", "no"),
    ];
    let shared = guest.map(|origin| {
        [
            ("access-control-allow-origin", origin.as_str()),
            ("access-control-allow-headers", "authorization, content-type, last-event-id"),
        ]
    });
    for (name, value) in always.into_iter().chain(shared.into_iter().flatten()) {
        if let Ok(value) = HeaderValue::from_str(value) {
            response.headers_mut().insert(name, value);
        }
    }
    response
}
