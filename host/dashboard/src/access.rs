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

use crate::error::{ApiErrorCode, ApiResult};
use crate::{AppState, DashboardOptions, TOKEN_VARIABLE};

/// Refuses to start without a token if other machines could reach the dashboard.
pub fn check_exposure(settings: &DashboardOptions) -> Result<(), InputError> {
    let exposed = match settings.origins.first() {
        _ if !settings.address.ip().is_loopback() => settings.address.ip().to_string(),
        Some(origin) if !settings.is_public => origin.clone(),
        _ => return Ok(()),
    };
    let error =
        InputError::new(format!("{exposed} is beyond loopback, so the dashboard needs a token there"));
    settings.token.as_ref().map(drop).ok_or(error.hint(format!("set {TOKEN_VARIABLE} to a secret")))
}

fn header_text(request: &Request, name: impl header::AsHeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Whether `host` is localhost, an `--origin` or an IP address. Any IP is safe: DNS rebinding needs a name.
fn is_own_host(settings: &DashboardOptions, host: &str) -> bool {
    let is_local = |authority: Authority| {
        authority.host().eq_ignore_ascii_case("localhost")
            || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    let is_proxy =
        |origin: &String| origin.split_once("://").is_some_and(|(_, own)| own.eq_ignore_ascii_case(host));
    !host.contains('@') && (host.parse().is_ok_and(is_local) || settings.origins.iter().any(is_proxy))
}

fn check(settings: &DashboardOptions, request: &Request) -> ApiResult<()> {
    let host = header_text(request, header::HOST).filter(|host| is_own_host(settings, host));
    let host = host.ok_or_else(|| {
        ApiErrorCode::FOREIGN_HOST
            .with_message("this Host is not the dashboard's; name a proxy's with `--origin`")
    })?;
    let is_api = request.uri().path() != "/";
    let is_foreign = match header_text(request, header::ORIGIN) {
        Some(origin) => {
            origin.strip_prefix("http://") != Some(host)
                && settings.origins.iter().chain(&settings.cors).all(|own| own != origin)
        }
        // Browsers send no Origin for an image or a link on another site, so check Sec-Fetch-Site.
        None => is_api && matches!(header_text(request, "sec-fetch-site"), Some("cross-site" | "same-site")),
    };
    if is_foreign {
        return Err(ApiErrorCode::FOREIGN_ORIGIN
            .with_message("a page of another site cannot call the dashboard, unless `--cors` names it"));
    }
    // Compare hashes, so that the time taken does not reveal the token.
    let token_hash = header_text(request, header::AUTHORIZATION)
        .and_then(|value| value.strip_prefix("Bearer "))
        .map(Digest::of);
    if is_api
        && request.method() != Method::OPTIONS
        && settings.token.as_ref().is_some_and(|token| token_hash != Some(Digest::of(token)))
    {
        return Err(ApiErrorCode::UNAUTHORIZED
            .with_message("send the dashboard's token as `Authorization: Bearer TOKEN`"));
    }
    if header_text(request, header::CONTENT_LENGTH).and_then(|length| length.parse::<usize>().ok())
        > Some(MAX_API_REQUEST_BYTES)
    {
        return Err(too_large());
    }
    Ok(())
}

pub fn too_large() -> crate::error::ApiError {
    ApiErrorCode::TOO_LARGE.with_message(format!("a request's body is at most {MAX_API_REQUEST_BYTES} bytes"))
}

pub async fn check_access(State(app): AppState, request: Request, next: Next) -> Response {
    let cors_origin = header_text(&request, header::ORIGIN)
        .and_then(|origin| app.settings.cors.iter().find(|known| *known == origin));
    let mut response = match check(&app.settings, &request) {
        Err(refusal) => refusal.into_response(),
        Ok(()) if request.method() == Method::OPTIONS => StatusCode::NO_CONTENT.into_response(),
        Ok(()) => next.run(request).await,
    };
    let policy = format!("{}; frame-ancestors 'none'", *web::CONTENT_SECURITY_POLICY);
    let always = [
        ("content-security-policy", policy.as_str()),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "same-origin"),
        ("cache-control", "no-store"),
        // Stops nginx from buffering event streams.
        ("x-accel-buffering", "no"),
    ];
    let cors_headers = cors_origin.map(|origin| {
        [
            ("access-control-allow-origin", origin.as_str()),
            ("access-control-allow-headers", "authorization, content-type, last-event-id"),
        ]
    });
    for (name, value) in always.into_iter().chain(cors_headers.into_iter().flatten()) {
        if let Ok(value) = HeaderValue::from_str(value) {
            response.headers_mut().insert(name, value);
        }
    }
    response
}
