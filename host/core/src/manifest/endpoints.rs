//! Services, their endpoints, and what answers for them.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{Checked, check_env_name, check_name, inside_path, schema};
use crate::http::{Head, Reply};
use crate::limits::MAX_LATENCY_MS;
use crate::route::Route;
use crate::source::{Origin, to_json};
use crate::target::{Backend, Endpoint, Service};

const DEFAULT_LATENCY_MS: u64 = 50;
const DEFAULT_EVENT_GAP_MS: u64 = 10;

pub fn backend(backend: schema::Backend, origin: Origin) -> Checked<Backend> {
    let component = inside_path(&backend.component, &origin.key("component"))?;
    Ok(Backend { component, config: to_json(backend.with.into()), origin })
}

pub fn services(tables: BTreeMap<String, schema::Service>, origin: &Origin) -> Checked<Vec<Service>> {
    let mut services: Vec<Service> = Vec::new();
    for (name, service) in tables {
        let origin = origin.key(&name);
        check_name(&name, &origin)?;
        let url = url::Url::parse(&service.url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https") && url.query().is_none());
        let url = url.ok_or_else(|| {
            origin.key("url").error("expected a base URL, such as \"https://api.example.com/v1\"")
        })?;
        if let Some(env) = &service.env {
            check_env_name(env, &origin.key("env"))?;
            if let Some(other) = services.iter().find(|other| other.env == service.env) {
                return Err(origin
                    .key("env")
                    .error(format!("`{env}` already holds the URL of the service `{}`", other.name)));
            }
        }
        let backend = service.backend.map(|table| backend(table, origin.key("backend"))).transpose()?;
        services.push(Service { name, url, env: service.env, backend });
    }
    Ok(services)
}

pub fn endpoints(
    tables: BTreeMap<String, schema::Endpoint>,
    services: &[Service],
    has_backend: bool,
    origin: &Origin,
) -> Checked<Vec<Endpoint>> {
    let mut endpoints = Vec::new();
    let mut shapes = BTreeMap::new();
    for (name, table) in tables {
        let origin = origin.key(&name);
        let endpoint = endpoint(name, table, services, &origin)?;
        if endpoint.reply.is_none() && !has_backend && services[endpoint.service].backend.is_none() {
            let error = origin.error(format!("nothing answers the endpoint `{}`", endpoint.name));
            return Err(error.hint("give it a `reply`, or give the target a `[backend]`"));
        }
        if let Some(twin) = shapes.insert((endpoint.service, endpoint.route.shape()), endpoint.name.clone()) {
            return Err(origin.key("route").error(format!("the endpoint `{twin}` has the same route")));
        }
        endpoints.push(endpoint);
    }
    Ok(endpoints)
}

fn endpoint(
    name: String,
    table: schema::Endpoint,
    services: &[Service],
    origin: &Origin,
) -> Checked<Endpoint> {
    check_name(&name, origin)?;
    // `on = "model"` may name an endpoint or an effect only if the two agree.
    if super::layers::SELECTORS.contains(&name.as_str()) && name != table.effect.name() {
        return Err(origin
            .error(format!("`{name}` means something else in `on`, so this endpoint needs another name")));
    }
    let service = services.iter().position(|service| service.name == table.service).ok_or_else(|| {
        let error = origin.key("service").error(format!("there is no service called `{}`", table.service));
        error.suggest(&table.service, services.iter().map(|service| &service.name))
    })?;
    let latency_ms = wait_ms(table.latency_ms, DEFAULT_LATENCY_MS, &origin.key("latency_ms"))?;
    if table.idempotency_header.as_ref().is_some_and(|header| header.parse::<http::HeaderName>().is_err()) {
        return Err(origin
            .key("idempotency_header")
            .error("expected the name of a header, such as \"Idempotency-Key\""));
    }
    Ok(Endpoint {
        name,
        service,
        route: Route::parse(&table.route).map_err(|message| origin.key("route").error(message))?,
        effect: table.effect,
        latency_ms,
        idempotency_header: table.idempotency_header.map(|header| header.to_ascii_lowercase()),
        reply: table.reply.map(|table| reply(table, latency_ms, &origin.key("reply"))).transpose()?,
    })
}

fn wait_ms(given: Option<u64>, default: u64, origin: &Origin) -> Checked<u64> {
    match given.unwrap_or(default) {
        ms if ms <= MAX_LATENCY_MS => Ok(ms),
        _ => Err(origin.error(format!("a wait is at most {MAX_LATENCY_MS} ms"))),
    }
}

fn reply(table: schema::Reply, delay_ms: u64, origin: &Origin) -> Checked<Reply> {
    let gap_ms = wait_ms(table.event_gap_ms, DEFAULT_EVENT_GAP_MS, &origin.key("event_gap_ms"))?;
    let (content_type, chunks) = match (table.json, table.body, table.sse) {
        (Some(json), None, None) => ("application/json", vec![(0, to_json(json).to_string().into())]),
        (None, body, None) => ("text/plain; charset=utf-8", vec![(0, body.unwrap_or_default().into())]),
        (None, None, Some(events)) => {
            ("text/event-stream", events.iter().map(|data| (gap_ms, event(data))).collect())
        }
        _ => return Err(origin.error("a reply has only one of `json`, `body` and `sse`")),
    };
    let text = |value: toml::Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let mut headers: Vec<_> = table.headers.into_iter().map(|(name, value)| (name, text(value))).collect();
    if !headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("content-type")) {
        headers.push(("content-type".into(), content_type.into()));
    }
    let head = Head::new(table.status.unwrap_or(200), headers)
        .map_err(|flaw| origin.error(format!("the reply has {flaw}")))?;
    Ok(Reply { delay_ms, head, chunks, repeat: false })
}

fn event(data: &str) -> Bytes {
    let lines: String =
        data.split('\n').map(|line| format!("data: {}\n", line.trim_end_matches('\r'))).collect();
    format!("{lines}\n").into()
}
