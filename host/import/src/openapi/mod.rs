//! Imports services and endpoints from an OpenAPI 2 or 3 document.

mod document;
mod examples;
mod paths;

use std::collections::BTreeMap;
use std::sync::Arc;

use bulwark_common::InputError;
use bulwark_common::http::Effect;
use bulwark_common::limits::MAX_ITEMS;
use bulwark_common::source::SourceFile;
use bulwark_common::text::join_limited;
use bulwark_core::route::Route;
use bulwark_redact::Scrubber;
use serde_json::{Value, json};
use url::Url;

use self::document::OpenApiDocument;
use self::examples::ExampleBuilder;
use crate::effects::{self, InferredEffect};
use crate::left_out::LeftOut;
use crate::manifest::{DraftEndpoint, to_toml};
use crate::{
    DraftManifest, DraftTarget, ImportContext, ReadRelativeFile, idempotency, is_wanted, names, rules,
    services,
};

const METHODS: [&str; 9] = ["get", "post", "put", "patch", "delete", "head", "query", "options", "trace"];
/// The keys that hold paths. Azure lists under `x-ms-paths` the paths that differ only in their query.
const PATH_TABLES: [&str; 2] = ["paths", "x-ms-paths"];
const REPLIES_NAMED: usize = 3;

fn entries(table: &Value) -> impl Iterator<Item = (&String, &Value)> {
    table.as_object().into_iter().flatten()
}

/// Returns an operation's base URL. The first of `owners` that has `servers` overrides the document's.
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

/// Builds an endpoint's `reply` from the first successful response that the operation describes.
fn example_reply<'a>(
    builder: &mut ExampleBuilder<'a>,
    operation: &'a Value,
    scrub: &dyn Fn(&str) -> String,
) -> Value {
    let responses = builder.follow(&operation["responses"]);
    let success = ['2', '3'].iter().find_map(|class| {
        entries(responses).find(|(status, _)| status.starts_with(*class) && *status != "304")
    });
    let status = success
        .and_then(|(status, _)| status.parse::<u16>().ok())
        .filter(|status| (200..400).contains(status))
        .unwrap_or(200);
    let response = builder.follow(success.map_or(&responses["default"], |(_, response)| response));
    let content =
        response["content"].as_object().into_iter().flatten().min_by_key(|(kind, _)| !kind.contains("json"));
    let (kind, media) = content.map_or(("application/json", response), |(kind, media)| (kind, media));
    let example = builder.body(media);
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
        example if to_toml(&example).is_some() && !text.contains("null") && !text.contains("\"expr\"") => {
            json!({"status": status, "json": example})
        }
        _ => json!({"status": status, "headers": {"content-type": "application/json"}, "body": text}),
    }
}

/// Whether a schema, or a part of its `allOf`, has this property.
fn has_property(document: &OpenApiDocument, schema: &Value, name: &str, depth: usize) -> bool {
    const MAX_DEPTH: usize = 4;
    let schema = document.follow_or_null(schema);
    let mut parts = schema["allOf"].as_array().into_iter().flatten();
    schema["properties"].get(name).is_some()
        || (depth < MAX_DEPTH && parts.any(|part| has_property(document, part, name, depth + 1)))
}

/// Builds the endpoint for an operation. `base` is the base URL that the document itself gives.
fn endpoint(
    document: &OpenApiDocument,
    base: &str,
    operation: &Value,
    parameters: &[&Value],
    route: Route,
) -> DraftEndpoint {
    let named = operation["operationId"].as_str().map(names::snake_case).filter(|name| !name.is_empty());
    let body = document.follow_or_null(&operation["requestBody"]);
    // An operation with no body calls a model if it has the name that OpenAI's own document uses.
    let names_a_model = has_property(document, &body["content"]["application/json"]["schema"], "model", 0)
        || (body.is_null()
            && named.as_deref().is_some_and(|name| ["create_response", "create_completion"].contains(&name)));
    let evidence = match route.method == "POST" && effects::is_model_call(&route.path, names_a_model) {
        true => InferredEffect::Certain(Effect::Model),
        false => effects::infer_from_route(&route),
    };
    let headers = parameters.iter().filter(|parameter| parameter["in"] == "header");
    let header = headers
        .filter_map(|header| header["name"].as_str())
        .find(|name| bulwark_protocols::is_key_header(&name.to_lowercase()));
    let known =
        || idempotency::known_header(&route.method, &format!("{}{}", base.trim_end_matches('/'), route.path));
    DraftEndpoint {
        idempotency_header: header
            .map(String::from)
            .or_else(known)
            .filter(|_| evidence.effect() == Effect::Write),
        ..DraftEndpoint::inferred(named.unwrap_or_else(|| names::endpoint_name(&route)), route, evidence)
    }
}

/// Finds the service at this base URL or adds it, and returns its name.
fn find_or_add_service(
    manifest: &mut DraftManifest,
    base: &str,
    file: &SourceFile,
) -> Result<String, InputError> {
    let url = Url::parse(base)
        .ok()
        .filter(|url| url.scheme().starts_with("http") && url.query().is_none() && url.username().is_empty());
    let url = url.ok_or_else(|| {
        InputError::new(format!("{} gives no whole base URL for its service", file.name))
            .hint("give one with `--url https://api.example.com/v1`")
    })?;
    let variable = format!("{}_URL", names::service_name(&url).to_uppercase());
    let index = services::find_or_add(manifest, &[(variable, url.clone())], &url, url.path());
    Ok(manifest.services[index].name.clone())
}

fn parenthesised(flaw: String) -> String {
    format!("({flaw})")
}

/// One method of one path.
struct OpenApiOperation<'a> {
    method: String,
    path: &'a str,
    item: &'a Value,
    /// The operation object, or the reason that its `$ref` is broken.
    body: Result<&'a Value, String>,
}

fn operations<'a>(document: &'a OpenApiDocument, left_out: &mut LeftOut) -> Vec<OpenApiOperation<'a>> {
    let (root, mut found) = (document.root(), Vec::new());
    for table in PATH_TABLES {
        let paths = document
            .follow(&root[table])
            .map_err(|flaw| left_out.add(parenthesised(flaw), table))
            .unwrap_or(&Value::Null);
        for (path, item) in entries(paths).filter(|(path, _)| !path.starts_with("x-")) {
            let item = document
                .follow(item)
                .map_err(|flaw| left_out.add(parenthesised(flaw), path))
                .unwrap_or(&Value::Null);
            for (method, body) in
                entries(item).filter(|(method, _)| METHODS.contains(&&*method.to_lowercase()))
            {
                found.push(OpenApiOperation {
                    method: method.to_uppercase(),
                    path,
                    item,
                    body: document.follow(body),
                });
            }
        }
    }
    entries(&root["webhooks"])
        .for_each(|(name, _)| left_out.add("for a webhook, which the service calls and not the agent", name));
    found
}

pub fn from_openapi(
    context: ImportContext,
    file: &Arc<SourceFile>,
    beside: ReadRelativeFile,
    url: Option<&str>,
    only: &[String],
) -> Result<DraftTarget, InputError> {
    let (document, scrubber) = (OpenApiDocument::read(file, beside)?, context.scrubber());
    // Scrub each example separately, or one example's password would be replaced in all the others.
    let scrub = |example: &str| {
        let mut own = Scrubber::default();
        context.keep.iter().for_each(|value| own.keep(value));
        own.learn_text(example);
        scrubber.text(&own.text(example))
    };
    let (mut manifest, mut left_out, mut wanted) = (context.manifest, LeftOut::default(), 0);
    // The known routes, keyed by service and shape. The value is true if this import has met the route.
    let mut routes: BTreeMap<_, _> = manifest
        .endpoints
        .iter()
        .map(|known| ((known.service.clone(), known.route.shape()), false))
        .collect();
    let mut broken_replies = BTreeMap::<_, Vec<_>>::new();
    for OpenApiOperation { method, path, item, body } in operations(&document, &mut left_out) {
        let (call, operation) = (format!("{method} {path}"), body.clone().unwrap_or(&Value::Null));
        let own_base = base_url(document.root(), [operation, item]);
        let base = url.unwrap_or(&own_base);
        if !is_wanted(only, &method, &format!("{}{path}", base.trim_end_matches('/')))
            && !is_wanted(only, &method, path)
        {
            continue;
        }
        wanted += 1;
        let lists = [item, operation].map(|owner| document.follow_or_null(&owner["parameters"]));
        let parameters = lists.into_iter().filter_map(Value::as_array).flatten();
        let parameters: Vec<_> = parameters.map(|parameter| document.follow_or_null(parameter)).collect();
        let route = match body.and_then(|_| paths::route(&method, &own_base, path, &parameters)) {
            Ok(_) if ["OPTIONS", "TRACE"].contains(&&*method) => {
                Err("an agent has no use for OPTIONS or TRACE".into())
            }
            route => route,
        };
        let Ok(route) = route.map_err(|flaw| left_out.add(parenthesised(flaw), &call)) else { continue };
        // One operation may have a server of its own that only its user knows, such as `https://{agent_url}`.
        let service = match find_or_add_service(&mut manifest, base, file) {
            Err(_) if base != base_url(document.root(), [&Value::Null; 2]) && url.is_none() => {
                left_out.add("with a server of its own that is no whole URL", &call);
                continue;
            }
            service => service?,
        };
        match routes.insert((service.clone(), route.shape()), true) {
            Some(true) => left_out.add("with the route of an earlier one, which answers instead", &call),
            Some(false) => {}
            None => {
                let mut builder = ExampleBuilder::new(&document);
                let reply = example_reply(&mut builder, operation, &scrub);
                manifest.add_endpoint(
                    &service,
                    DraftEndpoint { reply, ..endpoint(&document, &own_base, operation, &parameters, route) },
                );
                builder
                    .broken_ref
                    .into_iter()
                    .for_each(|flaw| broken_replies.entry(flaw).or_default().push(call.clone()));
            }
        }
        if manifest.endpoints.len() > MAX_ITEMS {
            let error = InputError::new(format!("{} has more than {MAX_ITEMS} operations", file.name));
            return Err(error.hint("take those that the agent calls, as in `--only /v1/refunds`"));
        }
    }
    let mut notes = left_out.notes("operation");
    if wanted == 0 || manifest.endpoints.is_empty() {
        let named = if only.is_empty() { "" } else { " that `--only` names" };
        let causes: String = notes.iter().take(REPLIES_NAMED).map(|note| format!("; {note}")).collect();
        return Err(InputError::new(format!("{} has no operation{named}{causes}", file.name)));
    }
    notes.extend(broken_replies.iter().map(|(flaw, calls)| {
        format!("the reply to {} is not whole: {flaw}", join_limited(calls, REPLIES_NAMED))
    }));
    notes.extend(effects::guessed_effects_note(&manifest));
    manifest.write_endpoints();
    rules::add_starter_rules(&mut manifest, &[]);
    notes.push("each `reply` is an example from the document, or made up from its schema; edit those that the agent reads".into());
    Ok(DraftTarget { manifest: manifest.text(), notes, ..DraftTarget::default() })
}
