//! Infers whether a call is a read, a write or a model call. Reads are retried freely and no rule checks
//! them, so a call is a read only if a protocol or the tool says so. A name alone makes it a write.

use apollo_parser::Parser;
use apollo_parser::cst::Definition;
use bulwark_common::http::{Effect, Request, TimedResponse, fields_to_json};
use bulwark_common::json::items;
use bulwark_common::text::is_listed;
use bulwark_core::cassette_file::CapturedCall;
use bulwark_core::route::Route;
use bulwark_protocols::{jsonrpc, model, sse};
use serde_json::Value;

use crate::names::snake_case;

const READING_VERBS: &str = "get list search find read fetch query lookup look retrieve describe check count enrich \
    embeddings moderations rerank token validate preview";
/// Verbs that suggest a write even in a GET, as in Telegram's `sendMessage`.
const WRITING_VERBS: &str = "send delete remove create cancel unsubscribe pay sendmail sendmsg sendsms";
/// Query parameters that name what a request does, as AWS's `Action` does.
const ACTION_PARAMETERS: &str = "action method _method cmd command op operation";
const SCRIPT_ENDINGS: [&str; 5] = [".php", ".asp", ".aspx", ".cgi", ".json"];
/// The methods of MCP and A2A that change nothing but the session.
const PROTOCOL_READS: &str = "initialize ping server/discover tools/list prompts/list prompts/get resources/list \
    resources/read resources/templates/list resources/subscribe resources/unsubscribe subscriptions/listen \
    completion/complete logging/setLevel tasks/get tasks/list tasks/result tasks/resubscribe \
    tasks/pushNotificationConfig/get tasks/pushNotificationConfig/list agent/getAuthenticatedExtendedCard";
const PROTOCOL_WRITES: &str = "message/send message/stream tasks/send tasks/cancel";

/// A call's effect, and whether it is certain or guessed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum InferredEffect {
    Certain(Effect),
    /// Only the name is known, so the call is treated as a write.
    Guess,
}

const READ: InferredEffect = InferredEffect::Certain(Effect::Read);
const WRITE: InferredEffect = InferredEffect::Certain(Effect::Write);

impl InferredEffect {
    pub fn effect(self) -> Effect {
        if let Self::Certain(effect) = self { effect } else { Effect::Write }
    }
}

/// Infers the effect from the HTTP method. It is only a guess if the route's name suggests otherwise.
pub fn infer_from_route(route: &Route) -> InferredEffect {
    let path = SCRIPT_ENDINGS.iter().fold(&*route.path, |path, ending| path.trim_end_matches(ending));
    let name = path.trim_end_matches('/').rsplit(['/', ':', '.']).next().filter(|name| !name.ends_with('}'));
    let name = snake_case(name.unwrap_or_default());
    let verb = name.split('_').next().unwrap_or_default();
    match route.method.as_str() {
        "GET" if is_listed(WRITING_VERBS, verb) || name == "post_message" => InferredEffect::Guess,
        "GET" | "HEAD" | "OPTIONS" | "QUERY" | "PROPFIND" => READ,
        "POST" if is_listed(READING_VERBS, verb) => InferredEffect::Guess,
        _ => WRITE,
    }
}

/// Whether the query or a header says what a GET does, so that its method does not.
fn names_an_action(request: &Request) -> bool {
    let mut parameters = form_urlencoded::parse(request.path_and_query().1.as_bytes());
    parameters.any(|(name, _)| is_listed(ACTION_PARAMETERS, &name.to_lowercase()))
        || request.headers.get("x-http-method-override").is_some()
}

/// Whether this response could be a model's. It is true for an error or a stream, which cannot tell.
pub fn may_be_model_response(response: &TimedResponse) -> bool {
    let reply = serde_json::from_slice::<Value>(&response.body).ok().filter(|_| response.head.is_success());
    reply.is_none_or(|reply| model::all(|api| api.reply_markers).any(|field| reply.pointer(field).is_some()))
}

/// Infers the effect of a request that is not JSON-RPC or POSTed GraphQL, from its contents or route.
pub fn infer_from_request(request: &Request, route: &Route) -> InferredEffect {
    let (fields, path) = (request.fields().unwrap_or_default(), request.path_and_query().0);
    let computes = fields.get("model").is_some()
        && model::all(|api| api.computing_paths).any(|ending| path.ends_with(ending));
    match request.method.as_str() {
        // This request only closes an MCP session.
        "DELETE" if request.headers.get("mcp-session-id").is_some() => READ,
        // Other grants use up a code or a refresh token.
        "POST" if computes || fields["grant_type"] == "client_credentials" => READ,
        "POST" if request.headers.get("x-amz-target").is_some() => InferredEffect::Guess,
        "GET" => match infer_from_graphql(&fields_to_json(request.path_and_query().1.as_bytes())) {
            Some(WRITE) => WRITE,
            _ if names_an_action(request) => InferredEffect::Guess,
            _ => infer_from_route(route),
        },
        _ => infer_from_route(route),
    }
}

pub fn infer_from_json_rpc(method: &str) -> InferredEffect {
    match method {
        _ if is_listed(PROTOCOL_READS, method) || method.starts_with("notifications/") => READ,
        _ if is_listed(PROTOCOL_WRITES, method) => WRITE,
        _ => InferredEffect::Guess,
    }
}

/// Infers a GraphQL call's effect. Returns `None` unless `query` parses and has the named operation.
pub fn infer_from_graphql(call: &Value) -> Option<InferredEffect> {
    let tree = Parser::new(call["query"].as_str()?).parse();
    let wanted = call["operationName"].as_str().filter(|name| !name.is_empty());
    let mut inferred = None;
    for definition in tree.document().definitions() {
        if let Definition::OperationDefinition(operation) = definition
            && wanted.is_none_or(|wanted| operation.name().is_some_and(|name| name.text() == wanted))
        {
            let mutates = operation.operation_type().is_some_and(|kind| kind.mutation_token().is_some());
            inferred = if mutates { Some(WRITE) } else { inferred.or(Some(READ)) };
        }
    }
    inferred.filter(|_| tree.errors().len() == 0)
}

/// Returns the effect that the MCP server declares for the tool in `call`, from any `tools/list` in `all`.
pub fn declared_by_mcp_server(call: &CapturedCall, all: &[&CapturedCall]) -> Option<Effect> {
    let json = call.request.json().filter(jsonrpc::is_tool_call)?;
    let is_list = |other: &&&CapturedCall| {
        (&other.origin, &other.request.path) == (&call.origin, &call.request.path)
            && other.request.json().is_some_and(|json| json["method"] == "tools/list")
    };
    let bodies = all.iter().filter(is_list).map(|list| &list.response.body[..]);
    bodies.flat_map(|body| sse::data_lines(body).chain([body])).find_map(|text| {
        let message: Value = serde_json::from_slice(text).ok()?;
        let tool = items(&message["result"]["tools"]).find(|tool| tool["name"] == json["params"]["name"])?;
        Some(if tool["annotations"]["readOnlyHint"].as_bool()? { Effect::Read } else { Effect::Write })
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_graphql_call_is_a_read_only_if_its_operation_parses_as_one() {
        let both = "query Get { a } mutation Set { b }";
        for (query, name, inferred) in [
            ("#graphql\n mutation M { refund(id: 1) { id } }", None, Some(WRITE)),
            ("fragment F on R { id } mutation { refund { ...F } }", None, Some(WRITE)),
            ("# mutation\n{ order(note: \"mutation\") { id } }", None, Some(READ)),
            (both, Some("Get"), Some(READ)),
            (both, Some("Set"), Some(WRITE)),
            (both, None, Some(WRITE)),
            (both, Some("Other"), None),
            ("DELETE FROM orders", None, None),
            ("query { a", None, None),
        ] {
            assert_eq!(
                infer_from_graphql(&json!({"query": query, "operationName": name})),
                inferred,
                "{query}"
            );
        }
    }

    #[test]
    fn a_name_alone_never_makes_a_read() {
        for (route, inferred) in [
            ("GET /orders/{id}", READ),
            ("GET /senders", READ),
            ("GET /bot/sendMessage", InferredEffect::Guess),
            ("GET /api/sendmail.php", InferredEffect::Guess),
            ("POST /people/search", InferredEffect::Guess),
            ("POST /repos/{repo}/check-runs", InferredEffect::Guess),
            ("POST /refunds", WRITE),
            ("DELETE /lists", WRITE),
        ] {
            assert_eq!(infer_from_route(&Route::parse(route).unwrap()), inferred, "{route}");
        }
        let methods = ["tools/list", "message/send", "orders/get", "getBalance"];
        assert_eq!(
            methods.map(infer_from_json_rpc),
            [READ, WRITE, InferredEffect::Guess, InferredEffect::Guess]
        );
    }
}
