//! Validates the `[endpoints]` tables, and compiles their replies.

use std::collections::BTreeMap;

use bulwark_common::http::Effect;
use bulwark_common::limits::DEFAULT_LATENCY_MS;
use bulwark_common::source::{Origin, to_json};
use bulwark_core::reply::{EndpointReply, Written};
use bulwark_core::route::Route;
use bulwark_core::target::{Api, Endpoint, Service};
use bulwark_protocols::jsonrpc;
use bulwark_rules::rule_variables::REPLY_VARIABLES;
use serde_json::Value;

use crate::checks::TemplateCompiler;
use crate::validate::{InputResult, check_header, check_name, check_wait, require};
use crate::{SELECTORS, schema};

pub fn load_endpoints(
    tables: BTreeMap<String, schema::Endpoint>,
    services: &[Service],
    has_backend: bool,
    origin: &Origin,
) -> InputResult<Vec<Endpoint>> {
    let (mut endpoints, mut replies) = (Vec::new(), Vec::new());
    let mut shapes = BTreeMap::new();
    for (name, mut table) in tables {
        let (origin, reply) = (origin.key(&name), table.reply.take());
        let endpoint = load_endpoint(name, table, services, &origin)?;
        let service = &services[endpoint.service];
        let is_live = service.live.is_some() && endpoint.effect == Effect::Model;
        let has_source = is_live || has_backend || service.backend.is_some() || service.cassette.is_some();
        if reply.is_none() && !has_source {
            let error = origin.error(format!("nothing answers the endpoint `{}`", endpoint.name));
            return Err(error.hint("give it a `reply`, its service `cassettes`, or the target a `[backend]`"));
        }
        let shape = (endpoint.service, endpoint.route.shape(), endpoint.body.to_string());
        if let Some(duplicate) = shapes.insert(shape, endpoint.name.clone()) {
            let error = origin.key("route").error(format!("the endpoint `{duplicate}` has the same route"));
            return Err(error.hint("to tell them apart by what the request holds, give one a `body`"));
        }
        replies.push((reply, origin.key("reply")));
        endpoints.push(endpoint);
    }
    // A reply may read the calls to any endpoint, so replies are compiled once all endpoints are known.
    for (index, (reply, origin)) in replies.into_iter().enumerate() {
        let reply = reply.map(|reply| compile_reply(reply, endpoints[index].latency_ms, &endpoints, &origin));
        endpoints[index].reply = reply.transpose()?;
    }
    Ok(endpoints)
}

fn load_endpoint(
    name: String,
    table: schema::Endpoint,
    services: &[Service],
    origin: &Origin,
) -> InputResult<Endpoint> {
    check_name(&name, origin)?;
    // An endpoint may share a name with a selector, as in `on = "model"`, only if it has that effect.
    let is_free = !SELECTORS.contains(&name.as_str()) || name == table.effect.name();
    let message = format!("`{name}` means something else in `on`, so this endpoint needs another name");
    require(is_free, origin, message)?;
    let service = services.iter().position(|service| service.name == table.service).ok_or_else(|| {
        let error = origin.key("service").error(format!("there is no service called `{}`", table.service));
        error.suggest(&table.service, services.iter().map(|service| &service.name))
    })?;
    let latency_ms = table.latency_ms.unwrap_or(DEFAULT_LATENCY_MS);
    check_wait(latency_ms, &origin.key("latency_ms"))?;
    let idempotency_header =
        check_header(table.idempotency_header, "Idempotency-Key", &origin.key("idempotency_header"))?;
    let route = Route::parse(&table.route).map_err(|message| origin.key("route").error(message))?;
    let body = table.body.filter(|body| !body.is_empty()).map_or(Value::Null, |body| to_json(body.into()));
    let (path, effect) = (format!("{}{}", services[service].base_path(), route.path), table.effect);
    let api = table.api.or_else(|| infer_api(&path, &body, effect));
    Ok(Endpoint { name, service, api, route, body, effect, latency_ms, idempotency_header, reply: None })
}

/// Infers an endpoint's protocol from its path, body and effect.
pub fn infer_api(path: &str, body: &Value, effect: Effect) -> Option<Api> {
    let path = path.trim_end_matches('/');
    match effect {
        Effect::Model => Api::of_model_path(path),
        _ if body["method"].is_string() => jsonrpc::is_tool_call(body).then_some(Api::Mcp),
        _ => path.ends_with("/mcp").then_some(Api::Mcp),
    }
}

fn compile_reply(
    written: Written<toml::Value>,
    delay_ms: u64,
    endpoints: &[Endpoint],
    origin: &Origin,
) -> InputResult<EndpointReply> {
    let written = written.try_map(|value, _| InputResult::Ok(to_json(value)))?;
    // Validate the reply as written. A computed status is left out; any other `expr` is valid text or JSON.
    let status = written.status.clone().filter(|status| status.get("expr").is_none());
    let as_written =
        Written { status, ..written.clone() }.reply(delay_ms).map_err(|error| origin.error(error))?;
    let mut compiler = TemplateCompiler { variables: &REPLY_VARIABLES, endpoints, expressions: Vec::new() };
    let computed = written.try_map(|value, place| compiler.compile(value, &origin.below(&place)))?;
    if compiler.expressions.is_empty() {
        return Ok(EndpointReply::Fixed(as_written));
    }
    Ok(EndpointReply::Computed(computed.into(), compiler.expressions))
}
