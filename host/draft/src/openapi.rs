//! OpenAPI 2 and 3, in JSON or YAML.

use std::sync::Arc;

use bulwark_core::InputError;
use bulwark_core::http::Effect;
use bulwark_core::limits::MAX_ITEMS;
use bulwark_core::route::Route;
use bulwark_core::scrub::Scrubber;
use bulwark_core::source::Source;
use serde_json::{Value, json};
use url::Url;

use crate::effects::{self, Evidence};
use crate::examples::{Maker, resolve};
use crate::manifest::{Endpoint, toml};
use crate::{Draft, Manifest, Setting, is_wanted, names, rules, services};

const METHODS: [&str; 6] = ["get", "post", "put", "patch", "delete", "head"];
/// Of a YAML document. Stripe's has about half a million.
const MAX_NODES: usize = 20_000_000;

fn parse(file: &Source) -> Result<Value, InputError> {
    let refuse = |flaw: String| InputError::new(format!("{} is {flaw}", file.name));
    let document: Value = if file.text.trim_start().starts_with('{') {
        serde_json::from_str(&file.text).map_err(|error| refuse(format!("not valid JSON: {error}")))?
    } else {
        let options = serde_saphyr::options! {
            budget: serde_saphyr::budget! { max_nodes: MAX_NODES, max_events: 2 * MAX_NODES, max_total_scalar_bytes: 1 << 30, enforce_alias_anchor_ratio: false, },
            duplicate_keys: serde_saphyr::options::DuplicateKeyPolicy::LastWins,
            strict_booleans: true,
            with_snippet: false,
        };
        serde_saphyr::from_str_with_options(&file.text, options)
            .map_err(|error| refuse(format!("not valid YAML: {error}")))?
    };
    match document.get("openapi").or(document.get("swagger")) {
        Some(_) if document["paths"].is_object() => Ok(document),
        Some(_) => Err(refuse("an OpenAPI document with no `paths`".into())),
        None => Err(refuse("not an OpenAPI document: it has no `openapi` or `swagger` version".into())),
    }
}

/// `owners` may each have `servers` of their own, and the first that does wins.
fn base_url(document: &Value, owners: [&Value; 2]) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    if let Some(host) = document["host"].as_str() {
        let is_plain = document["schemes"] == json!(["http"]);
        return format!(
            "http{}://{host}{}",
            if is_plain { "" } else { "s" },
            document["basePath"].as_str().unwrap_or_default()
        );
    }
    let server = owners.iter().find_map(|owner| owner["servers"].get(0)).unwrap_or(&document["servers"][0]);
    let variables = server["variables"].as_object().into_iter().flatten();
    let url = server["url"].as_str().unwrap_or_default().to_owned();
    variables
        .fold(url, |url, (name, variable)| url.replace(&format!("{{{name}}}"), &text(&variable["default"])))
}

/// The first success that the operation describes.
fn reply(maker: &mut Maker, operation: &Value, scrub: &dyn Fn(&str) -> String) -> Value {
    let responses = || operation["responses"].as_object().into_iter().flatten();
    let success = responses().find(|(status, _)| status.starts_with('2'));
    let status = success
        .and_then(|(status, _)| status.parse::<u16>().ok())
        .filter(|status| (200..300).contains(status))
        .unwrap_or(200);
    let response = maker.follow(success.map_or(&operation["responses"]["default"], |(_, response)| response));
    let content =
        response["content"].as_object().into_iter().flatten().min_by_key(|(kind, _)| !kind.contains("json"));
    let (kind, media) = content.map_or(("application/json", response), |(kind, media)| (kind, media));
    let example = maker.body(media);
    // Some documents give JSON as a string.
    let example = example
        .as_str()
        .and_then(|text| serde_json::from_str(text).ok())
        .filter(|_| kind.contains("json"))
        .unwrap_or(example);
    let text = scrub(&example.to_string());
    match serde_json::from_str(&text).unwrap_or_default() {
        Value::Null => json!({"status": status}),
        Value::String(body) if !kind.contains("json") && !kind.contains('*') => {
            json!({"status": status, "headers": {"content-type": kind}, "body": body})
        }
        example if toml(&example).is_some() && !text.contains("null") && !text.contains("\"expr\"") => {
            json!({"status": status, "json": example})
        }
        _ => json!({"status": status, "headers": {"content-type": "application/json"}, "body": text}),
    }
}

/// Whether a schema, or one that it is made of, has this property.
fn has_property(document: &Value, schema: &Value, name: &str, depth: usize) -> bool {
    const MAX_DEPTH: usize = 4;
    let schema = resolve(document, schema);
    let mut parts = schema["allOf"].as_array().into_iter().flatten();
    schema["properties"].get(name).is_some()
        || (depth < MAX_DEPTH && parts.any(|part| has_property(document, part, name, depth + 1)))
}

fn endpoint(document: &Value, item: &Value, operation: &Value, route: Route) -> Endpoint {
    let named = operation["operationId"].as_str().map(names::snake).filter(|name| !name.is_empty());
    let body = resolve(document, &operation["requestBody"]);
    // With no body to go by, an operation is a model's if it has the name that OpenAI's own document gives it.
    let names_a_model = has_property(document, &body["content"]["application/json"]["schema"], "model", 0)
        || (body.is_null()
            && named.as_deref().is_some_and(|name| ["create_response", "create_completion"].contains(&name)));
    let evidence = match route.method == "POST" && effects::is_model(&route.path, names_a_model) {
        true => Evidence::Certain(Effect::Model),
        false => effects::of_route(&route),
    };
    let parameters =
        [item, operation].into_iter().filter_map(|owner| owner["parameters"].as_array()).flatten();
    let headers = parameters
        .map(|parameter| resolve(document, parameter))
        .filter(|parameter| parameter["in"] == "header");
    let header = headers
        .filter_map(|header| header["name"].as_str())
        .find(|name| name.to_lowercase().contains("idempoten"));
    Endpoint {
        idempotency_header: header.filter(|_| evidence.effect() == Effect::Write).map(String::from),
        ..Endpoint::found(named.unwrap_or_else(|| names::of_route(&route)), route, evidence)
    }
}

/// A route that Bulwark can match: `{name}.{type}` becomes one parameter.
fn route(method: &str, path: &str) -> Result<Route, String> {
    let segment = |segment: &str| match segment.find('}').zip(segment.rfind('}')) {
        Some((first, last)) => format!("{}{}", &segment[..first], &segment[last..]),
        None => segment.to_owned(),
    };
    let path = path.split(['?', '#']).next().unwrap_or_default().replace(' ', "%20");
    Route::parse(&format!("{method} {}", path.split('/').map(segment).collect::<Vec<_>>().join("/")))
}

/// Finds the service at this base URL or adds it, and returns its name.
fn service(manifest: &mut Manifest, base: &str, file: &Source) -> Result<String, InputError> {
    let url = Url::parse(base)
        .ok()
        .filter(|url| url.scheme().starts_with("http") && url.query().is_none() && url.username().is_empty());
    let url = url.ok_or_else(|| {
        InputError::new(format!("{} gives no whole base URL for its service", file.name))
            .hint("give one with `--url https://api.example.com/v1`")
    })?;
    let variable = format!("{}_URL", names::of_host(&url).to_uppercase());
    let index = services::of(manifest, &[(variable, url.clone())], &url, url.path());
    Ok(manifest.services[index].name.clone())
}

pub fn from_openapi(
    setting: Setting,
    file: &Arc<Source>,
    url: Option<&str>,
    only: &[String],
) -> Result<Draft, InputError> {
    let (document, scrubber) = (parse(file)?, setting.scrubber());
    // Each example on its own, or one that has "string" for a password would change all the others.
    let scrub = |example: &str| {
        let mut own = Scrubber::default();
        setting.keep.iter().for_each(|value| own.keep(value));
        own.learn_text(example);
        scrubber.text(&own.text(example))
    };
    let (mut manifest, mut notes, mut wanted) = (setting.manifest, Vec::new(), 0);
    for (path, item) in
        document["paths"].as_object().into_iter().flatten().filter(|(path, _)| !path.starts_with("x-"))
    {
        let item = resolve(&document, item);
        notes.extend(item.is_null().then(|| {
            format!("{path} is left out: its `$ref` leads out of the file; bundle the document first")
        }));
        let operations = item
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(method, _)| METHODS.contains(&method.to_lowercase().as_str()));
        for (method, operation) in operations {
            let base = url.map_or_else(|| base_url(&document, [operation, item]), String::from);
            if !is_wanted(only, method, &format!("{}{path}", base.trim_end_matches('/')))
                && !is_wanted(only, method, path)
            {
                continue;
            }
            wanted += 1;
            let (service, call) =
                (service(&mut manifest, &base, file)?, format!("{} {path}", method.to_uppercase()));
            match route(method, path) {
                Ok(route)
                    if manifest
                        .endpoints
                        .iter()
                        .any(|known| known.service == service && known.route.shape() == route.shape()) => {}
                Ok(route) => {
                    let mut maker = Maker::new(&document);
                    let reply = reply(&mut maker, operation, &scrub);
                    manifest.add_endpoint(
                        &service,
                        Endpoint { reply, ..endpoint(&document, item, operation, route) },
                    );
                    notes.extend(maker.lost.map(|lost| {
                        format!("the reply to {call} is not whole: `{lost}` is not in the file")
                    }));
                }
                Err(flaw) => notes.push(format!("{call} is left out: {flaw}")),
            }
            if manifest.endpoints.len() > MAX_ITEMS {
                let error = InputError::new(format!("{} has more than {MAX_ITEMS} operations", file.name));
                return Err(error.hint("take those that the agent calls, as in `--only /v1/refunds`"));
            }
        }
    }
    if wanted == 0 {
        return Err(InputError::new(format!(
            "{} has no operation{}",
            file.name,
            if only.is_empty() { "" } else { " that `--only` names" }
        )));
    }
    notes.extend(effects::guesses(&manifest));
    manifest.write_endpoints();
    rules::add(&mut manifest, &[]);
    notes.push("each `reply` is an example from the document, or made up from its schema; edit those that the agent reads".into());
    Ok(Draft { manifest: manifest.text(), cassettes: Default::default(), tasks: Vec::new(), notes })
}
