//! Infers an endpoint's route, name and effect from one real call.

use bulwark_common::InputError;
use bulwark_common::http::{Effect, Request, TimedResponse};
use bulwark_core::route::Route;
use bulwark_core::target::Tools;
use bulwark_protocols::{is_idempotency_header, jsonrpc, model};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::effects::{self, InferredEffect};
use crate::manifest::{DraftEndpoint, DraftService};
use crate::names::{self, is_version, singular, snake_case};

/// The path endings of telemetry calls: OTLP, OpenAI's tracing, LangSmith, Langfuse and Sentry.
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

pub fn is_telemetry(request: &Request) -> bool {
    let path = request.path_and_query().0.trim_end_matches('/');
    request.method == "POST" && TELEMETRY_ENDINGS.iter().any(|ending| path.ends_with(ending))
}

/// Whether a path segment is an id. A capitalised word counts if it appears in `tasks`, the user's own text.
fn is_id(segment: &str, previous: &str, tasks: &str) -> bool {
    let plain = percent_decode_str(segment).decode_utf8_lossy();
    let digits = plain.chars().filter(char::is_ascii_digit).count();
    let is_a_number = plain.chars().all(|character| character.is_ascii_digit() || ".-".contains(character));
    match digits {
        _ if plain.contains(['@', ' ', '{', '}']) || plain.contains("scrubbed-") || !plain.is_ascii() => true,
        0 => plain.contains(char::is_uppercase) && tasks.contains(&*plain),
        // Versions are not ids, as in /v1, /2/tweets and /api/3/issue.
        _ if is_version(segment) => false,
        _ if is_a_number && (previous == "api" || (previous.is_empty() && digits <= 2)) => false,
        1 => is_a_number || singular(previous) != previous || plain.contains(['_', '-']),
        _ => true,
    }
}

/// Returns the path with a parameter in place of each id.
pub fn parameterise_path(path: &str, tasks: &str) -> String {
    let segments: Vec<_> = path.split('/').collect();
    let (mut parts, mut parameters) = (Vec::new(), Vec::new());
    for (previous, segment) in [""].iter().chain(&segments).zip(&segments) {
        // Keep an extension or a custom verb after an id, as in 7.json and m1:generate.
        let suffix = [".json", ".xml"].into_iter().find(|suffix| segment.ends_with(suffix));
        let is_verb = |rest: &&str| rest[1..].chars().all(|c| c.is_ascii_alphabetic());
        let suffix =
            suffix.or(segment.rfind(':').map(|at| &segment[at..]).filter(is_verb)).unwrap_or_default();
        if !is_id(&segment[..segment.len() - suffix.len()], previous, tasks) {
            parts.push((*segment).to_owned());
            continue;
        }
        let follows_an_id = parts.last().is_some_and(|part| part.contains('{'));
        let owner = if follows_an_id { String::new() } else { snake_case(&singular(previous)) };
        let name = names::unique_name("id", &owner, |name| parameters.iter().any(|taken| taken == name));
        parts.push(format!("{{{name}}}{suffix}"));
        parameters.push(name);
    }
    parts.join("/")
}

/// For a JSON-RPC or GraphQL call, returns its name, the body fields that identify it, and its effect.
fn rpc_operation(json: &Value, path: &str) -> Option<(String, Value, InferredEffect)> {
    if jsonrpc::is_message(json) {
        return Some(match (json["method"].as_str(), json["params"]["name"].as_str()) {
            (Some(method @ jsonrpc::TOOL_CALL), Some(tool)) => {
                (snake_case(tool), json!({"method": method, "params": {"name": tool}}), InferredEffect::Guess)
            }
            (Some(method), _) => {
                (snake_case(method), json!({"method": method}), effects::infer_from_json_rpc(method))
            }
            // With no method, this is the agent's response to a request from the server.
            (None, _) => {
                let part = ["result", "error"].into_iter().find(|part| json.get(part).is_some())?;
                (format!("rpc_{part}"), json!({part: {}}), InferredEffect::Certain(Effect::Read))
            }
        });
    }
    // A persisted query has only a name, and one that does not parse may be anything.
    let inferred = effects::infer_from_graphql(json)
        .or(path.to_lowercase().contains("graphql").then_some(InferredEffect::Guess))?;
    match (json["operationName"].as_str().filter(|name| !name.is_empty()), json["query"].as_str()) {
        (Some(name), _) => Some((snake_case(name), json!({"operationName": name}), inferred)),
        (None, query) => Some(("graphql".into(), json!({"query": query?}), inferred)),
    }
}

/// Infers the endpoint for a call. It has no service or latency yet, and its name may be taken.
/// `declared` is the effect that the tool itself declares, and `arguments` the JSON of all the model's tool calls.
pub fn infer_endpoint(
    request: &Request,
    response: &TimedResponse,
    service: &DraftService,
    declared: Option<Effect>,
    (tasks, arguments): (&str, &str),
) -> Result<DraftEndpoint, InputError> {
    let (whole_path, json) = (request.path_and_query().0, request.json().unwrap_or_default());
    let path = service.relative_path(whole_path);
    // The model may choose another word next time. In a write, such a word may name the action, so it stays.
    let is_chosen = |part: &str| {
        request.method == "GET" && !part.is_empty() && arguments.contains(&format!(":{}", json!(part)))
    };
    let marked =
        path.split('/').map(|part| if is_chosen(part) { "{}" } else { part }).collect::<Vec<_>>().join("/");
    let route = if service.tools.is_some() { path.into() } else { parameterise_path(&marked, tasks) };
    let route = Route::parse(&format!("{} {route}", request.method))?;
    let names_a_model = json.get("model").is_some()
        && model::all(|api| api.prompt_fields).any(|key| json.get(key).is_some())
        && effects::may_be_model_response(response);
    let (name, body, inferred) = if service.tools == Some(Tools::Functions) {
        (snake_case(&percent_decode_str(path).decode_utf8_lossy()), Value::Null, InferredEffect::Guess)
    } else if request.method == "POST" && model::is_call(whole_path, names_a_model) {
        ("model".into(), Value::Null, InferredEffect::Certain(Effect::Model))
    } else if let Some(operation) = rpc_operation(&json, whole_path) {
        operation
    } else {
        (names::endpoint_name(&route), Value::Null, effects::infer_from_request(request, &route))
    };
    let endpoint = DraftEndpoint::new(name, route, declared.map_or(inferred, InferredEffect::Certain));
    let header =
        request.headers.fields().iter().map(|(name, _)| name).find(|name| is_idempotency_header(name));
    Ok(DraftEndpoint { idempotency_header: header.cloned(), body, ..endpoint })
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
            ("POST /oauth2/token", "/oauth2/token", "token_oauth2", Effect::Write),
            ("GET /weather/Paris", "/weather/{id}", "get_weather", Effect::Read),
            ("POST /people/search", "/people/search", "search_people", Effect::Write),
            ("POST /orders/12:cancel", "/orders/{id}:cancel", "cancel_order", Effect::Write),
            ("GET /companies", "/companies", "list_companies", Effect::Read),
        ] {
            let (method, real) = call.split_once(' ').unwrap();
            let route =
                Route::parse(&format!("{method} {}", parameterise_path(real, "Is it warm in Paris?")))
                    .unwrap();
            assert_eq!(
                (&*route.path, &*names::endpoint_name(&route), effects::infer_from_route(&route).effect()),
                (path, name, effect)
            );
        }
    }
}
