//! What one real call suggests of its endpoint.

use std::sync::LazyLock;

use bulwark_core::http::{Effect, Request};
use bulwark_core::route::Route;
use bulwark_core::target::Tools;
use percent_encoding::percent_decode_str;
use regex::Regex;
use serde_json::{Value, json};

use crate::manifest::Endpoint;
use crate::names::{self, singular, snake};

const READING_VERBS: &str = "get list search find read fetch query lookup look retrieve describe check count enrich \
    embeddings moderations rerank token validate preview";
const MODEL_ENDINGS: [&str; 6] =
    ["/completions", "/responses", "/messages", "/chat", "/generate", "/complete"];
/// Those of OTLP, OpenAI's tracing, LangSmith, Langfuse and Sentry.
const TELEMETRY_ENDINGS: [&str; 8] = [
    "/v1/traces",
    "/v1/metrics",
    "/v1/logs",
    "/traces/ingest",
    "/runs/batch",
    "/runs/multipart",
    "/public/ingestion",
    "/envelope",
];

pub fn is_version(segment: &str) -> bool {
    static VERSION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new("^v[0-9]{1,2}(?:[.][0-9]+)?(?:[a-z]+[0-9]?)?$").expect("a valid pattern")
    });
    VERSION.is_match(segment)
}

pub fn is_telemetry(request: &Request) -> bool {
    let path = request.path_and_query().0.trim_end_matches('/');
    request.method == "POST" && TELEMETRY_ENDINGS.iter().any(|ending| path.ends_with(ending))
}

/// `tasks` are the user's own words, which a path's fixed parts are not.
fn is_id(segment: &str, previous: &str, tasks: &str) -> bool {
    let plain = percent_decode_str(segment).decode_utf8_lossy();
    let digits = plain.chars().filter(char::is_ascii_digit).count();
    let is_a_number = plain.chars().all(|character| character.is_ascii_digit() || ".-".contains(character));
    match digits {
        _ if plain.contains(['@', ' ', '{', '}']) || plain.contains("scrubbed-") || !plain.is_ascii() => true,
        0 => plain.contains(char::is_uppercase) && tasks.contains(&*plain),
        // As in /2/tweets, /api/3/issue, /oauth2 and /s3.
        _ if is_version(segment)
            || (is_a_number && (previous == "api" || (previous.is_empty() && digits <= 2))) =>
        {
            false
        }
        1 => is_a_number || singular(previous) != previous || plain.contains(['_', '-']),
        _ => true,
    }
}

/// The path with a parameter in place of each id.
pub fn template(path: &str, tasks: &str) -> String {
    let segments: Vec<_> = path.split('/').collect();
    let (mut parts, mut parameters) = (Vec::new(), Vec::new());
    for (previous, segment) in [""].iter().chain(&segments).zip(&segments) {
        // As in 7.json, and m1:generate.
        let suffix = [".json", ".xml"].into_iter().find(|suffix| segment.ends_with(suffix));
        let verb = segment
            .rfind(':')
            .map(|at| &segment[at..])
            .filter(|verb| verb[1..].chars().all(|c| c.is_ascii_alphabetic()));
        let suffix = suffix.or(verb).unwrap_or_default();
        if !is_id(&segment[..segment.len() - suffix.len()], previous, tasks) {
            parts.push((*segment).to_owned());
            continue;
        }
        let owner = if parts.last().is_some_and(|part| part.contains('{')) {
            String::new()
        } else {
            snake(&singular(previous))
        };
        let name = names::unused("id", &owner, |name| parameters.iter().any(|taken| taken == name));
        parts.push(format!("{{{name}}}{suffix}"));
        parameters.push(name);
    }
    parts.join("/")
}

/// A write, unless its name says otherwise: a write that is taken for a read would go unwatched.
pub fn effect_by_name(name: &str) -> Effect {
    let name = snake(name);
    let verb = name.split('_').next().unwrap_or_default();
    let does_more =
        name.contains("_or_") || name.contains("_and_") || name.ends_with("_in") || name.ends_with("_out");
    if READING_VERBS.split_whitespace().any(|known| known == verb) && !does_more {
        Effect::Read
    } else {
        Effect::Write
    }
}

pub fn effect_by_route(route: &Route) -> Effect {
    match route.method.as_str() {
        "GET" | "HEAD" | "OPTIONS" => Effect::Read,
        "POST" if !route.path.ends_with('}') => effect_by_name(
            route.path.trim_end_matches('/').rsplit(['/', ':', '.']).next().unwrap_or_default(),
        ),
        _ => Effect::Write,
    }
}

/// Its name may be taken, and it has no service or latency yet. `path` is the request's, below its service's base.
pub fn endpoint(
    request: &Request,
    path: &str,
    tools: Option<Tools>,
    tasks: &str,
) -> Result<Endpoint, String> {
    let route = if tools.is_some() { path.into() } else { template(path, tasks) };
    let route = Route::parse(&format!("{} {route}", request.method))?;
    let json = request.json().unwrap_or_default();
    let is_model = (MODEL_ENDINGS
        .iter()
        .any(|ending| request.path_and_query().0.trim_end_matches('/').ends_with(ending))
        && (json.get("model").is_some()
            && ["messages", "input", "prompt"].iter().any(|key| json.get(key).is_some())
            || path.ends_with("/chat/completions")))
        || path.to_lowercase().ends_with("generatecontent");
    let called = |name: &str, body: Value| (snake(name), body, effect_by_name(name));
    let (name, body, effect) =
        match (json["method"].as_str().filter(|_| json.get("jsonrpc").is_some()), json["query"].as_str()) {
            _ if tools == Some(Tools::Functions) => {
                called(&percent_decode_str(path).decode_utf8_lossy(), Value::Null)
            }
            _ if is_model => ("model".into(), Value::Null, Effect::Model),
            (Some(method @ "tools/call"), _) if json["params"]["name"].is_string() => {
                let tool = &json["params"]["name"];
                called(tool.as_str().unwrap_or_default(), json!({"method": method, "params": {"name": tool}}))
            }
            (Some(method), _) if method.contains('/') || ["initialize", "ping"].contains(&method) => {
                (snake(method), json!({"method": method}), Effect::Read)
            }
            (Some(method), _) => called(method, json!({"method": method})),
            (None, Some(query)) if path.contains("graphql") => {
                let effect =
                    if query.trim_start().starts_with("mutation") { Effect::Write } else { Effect::Read };
                match json["operationName"].as_str() {
                    Some(name) => (snake(name), json!({"operationName": name}), effect),
                    None => ("graphql".into(), json!({"query": query}), effect),
                }
            }
            _ => (names::of_route(&route), Value::Null, effect_by_route(&route)),
        };
    let header = request
        .headers
        .fields()
        .iter()
        .find(|(name, _)| name.contains("idempoten") && effect == Effect::Write);
    Ok(Endpoint {
        idempotency_header: header.map(|(name, _)| name.clone()),
        body,
        ..Endpoint::new(name, route, effect)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_become_parameters_and_routes_get_names() {
        for (call, path, name, effect) in [
            ("GET /v1/charges/ch_3Qx1", "/v1/charges/{id}", "get_charge", Effect::Read),
            ("POST /v1beta/refunds", "/v1beta/refunds", "create_refund", Effect::Write),
            ("PUT /users/7/orders/A1", "/users/{id}/orders/{order_id}", "update_order", Effect::Write),
            ("POST /api/3/issues/12/close", "/api/3/issues/{id}/close", "close_issue", Effect::Write),
            ("GET /2/tickets/9.json", "/2/tickets/{id}.json", "get_ticket", Effect::Read),
            ("POST /oauth2/token", "/oauth2/token", "token_oauth2", Effect::Read),
            ("GET /weather/Paris", "/weather/{id}", "get_weather", Effect::Read),
            ("POST /people/search", "/people/search", "search_people", Effect::Read),
            ("POST /orders/12:cancel", "/orders/{id}:cancel", "cancel_order", Effect::Write),
            ("GET /companies", "/companies", "list_companies", Effect::Read),
        ] {
            let (method, real) = call.split_once(' ').unwrap();
            let route =
                Route::parse(&format!("{method} {}", template(real, "Is it warm in Paris?"))).unwrap();
            assert_eq!(
                (&*route.path, &*names::of_route(&route), effect_by_route(&route)),
                (path, name, effect)
            );
        }
        assert_eq!(["getOrCreateUser", "check_in"].map(effect_by_name), [Effect::Write; 2]);
    }
}
