//! Validates the `[agent.server]` table.

use bulwark_common::limits::MAX_LATENCY_MS;
use bulwark_common::source::{Origin, to_json};
use bulwark_core::agent_server::{AgentServer, BodyFormat, RequestTemplate, VARIABLES};
use bulwark_core::reply::ValueTemplate;
use serde_json::{Value, json};

use crate::endpoints::compile_template;
use crate::{InputResult, checks, schema};

const PAYLOADS: [(&str, BodyFormat); 3] =
    [("json", BodyFormat::Json), ("form", BodyFormat::Form), ("body", BodyFormat::Text)];
const KEYS: [&str; 6] = ["route", "path", "headers", "json", "form", "body"];

pub fn load_server(table: schema::Server, origin: Origin) -> InputResult<AgentServer> {
    if table.answer.as_ref().is_some_and(|pointer| !pointer.starts_with('/')) {
        return Err(origin.key("answer").error("expected a JSON Pointer, such as \"/reply\""));
    }
    if table.linger_ms > MAX_LATENCY_MS {
        return Err(origin.key("linger_ms").error(format!("a wait is at most {MAX_LATENCY_MS} ms")));
    }
    let mut expressions = Vec::new();
    let request = compile_request(table.request, origin.key("request"), &mut expressions)?;
    if expressions
        .iter()
        .flat_map(|expression| expression.reads())
        .all(|(name, _)| !name.starts_with("task") && name != "messages")
    {
        let error = origin.key("request").error("the request does not hold the task");
        return Err(error.hint("write it as in json = { message.expr = \"task\" }"));
    }
    let mut other = |value: Option<_>, key| {
        value.map(|value| compile_request(value, origin.key(key), &mut expressions)).transpose()
    };
    Ok(AgentServer {
        port: table.port.filter(|port| *port > 0),
        ready: other(table.ready, "ready")?,
        reset: other(table.reset, "reset")?,
        answer: table.answer,
        linger_ms: table.linger_ms,
        request,
        origin,
    })
}

/// Compiles a request to the agent's server, written as a route string or as a table with a `route`.
fn compile_request(
    written: toml::Value,
    origin: Origin,
    expressions: &mut Vec<bulwark_expr::Expression>,
) -> InputResult<RequestTemplate> {
    let table = match to_json(written) {
        route @ Value::String(_) => json!({"route": route}),
        table => table,
    };
    if let Some(key) =
        table.as_object().into_iter().flat_map(|table| table.keys()).find(|key| !KEYS.contains(&key.as_str()))
    {
        return Err(origin.key(key).error(format!("unknown field `{key}`")).suggest(key, KEYS));
    }
    let route = table["route"].as_str().and_then(|route| route.trim().split_once(' '));
    let route =
        route.filter(|(method, path)| method.parse::<http::Method>().is_ok() && path.trim().starts_with('/'));
    let (method, path) = route.ok_or_else(|| {
        origin.key("route").error("expected a `route`: a method and a path, such as \"POST /chat\"")
    })?;
    let compile = |source: &str, origin: &Origin| checks::compile_expression(source, &VARIABLES, &[], origin);
    let mut part = |key: &str| {
        table
            .get(key)
            .map(|value| compile_template(value.clone(), &compile, &origin.key(key), expressions))
            .transpose()
    };
    let mut payloads = Vec::new();
    for (key, payload) in PAYLOADS {
        payloads.extend(part(key)?.map(|template| (payload, template)));
    }
    if payloads.len() > 1 {
        return Err(origin.error("a request has only one of `json`, `form` and `body`"));
    }
    let headers = match part("headers")? {
        None => Vec::new(),
        Some(ValueTemplate::Table(headers)) => headers,
        Some(_) => return Err(origin.key("headers").error("expected a table of headers")),
    };
    let path = part("path")?.unwrap_or(ValueTemplate::Plain(path.trim().into()));
    Ok(RequestTemplate {
        method: method.to_ascii_uppercase(),
        path,
        headers,
        payload: payloads.pop(),
        origin,
    })
}
