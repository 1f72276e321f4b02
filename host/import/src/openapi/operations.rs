//! Turns each operation of a document into an endpoint.

use std::collections::BTreeMap;
use std::sync::Arc;

use bulwark_common::InputError;
use bulwark_common::http::Effect;
use bulwark_common::json::{entries, items, to_text};
use bulwark_common::limits::MAX_ITEMS;
use bulwark_common::source::SourceFile;
use bulwark_common::text::join_limited;
use bulwark_core::route::Route;
use bulwark_protocols::{is_idempotency_header, model};
use serde_json::{Value, json};

use super::document::OpenApiDocument;
use super::examples::ExampleBuilder;
use super::paths;
use crate::context::{DraftTarget, ImportContext, ReadRelativeFile, is_wanted, new_scrubber};
use crate::effects::{self, InferredEffect};
use crate::left_out::LeftOut;
use crate::manifest::{DraftEndpoint, DraftManifest, to_toml};
use crate::{environment, idempotency, names, rules, services};

const METHODS: [&str; 9] = ["get", "post", "put", "patch", "delete", "head", "query", "options", "trace"];
/// The keys that hold paths. Azure lists under `x-ms-paths` the paths that differ only in their query.
const PATH_TABLES: [&str; 2] = ["paths", "x-ms-paths"];
const REPLIES_NAMED: usize = 3;

/// Returns an operation's base URL. The first of `owners` that has `servers` overrides the document's.
fn base_url(document: &Value, owners: [&Value; 2]) -> String {
    if let Some(host) = document["host"].as_str() {
        let scheme = if document["schemes"] == json!(["http"]) { "http" } else { "https" };
        return format!("{scheme}://{host}{}", document["basePath"].as_str().unwrap_or_default());
    }
    let server = owners.iter().find_map(|owner| owner["servers"].get(0)).unwrap_or(&document["servers"][0]);
    let mut url = server["url"].as_str().unwrap_or_default().to_owned();
    for (name, variable) in entries(&server["variables"]) {
        url = url.replace(&format!("{{{name}}}"), &to_text(&variable["default"]));
    }
    url
}

/// Builds an endpoint's `reply` from the first successful response that the operation describes.
/// If it describes none, its first redirect is used.
fn example_reply(builder: &mut ExampleBuilder, operation: &Value, scrub: &dyn Fn(&str) -> String) -> Value {
    let responses = builder.follow(&operation["responses"]);
    let success = ['2', '3'].iter().find_map(|class| {
        entries(responses).find(|(status, _)| status.starts_with(*class) && *status != "304")
    });
    let status = success.and_then(|(status, _)| status.parse::<u16>().ok());
    let status = status.filter(|status| (200..400).contains(status)).unwrap_or(200);
    let response = builder.follow(success.map_or(&responses["default"], |(_, response)| response));
    let content = entries(&response["content"]).min_by_key(|(kind, _)| !kind.contains("json"));
    let (kind, media) = content.map_or(("application/json", response), |(kind, media)| (kind, media));
    let example = builder.body(media);
    // Some documents give JSON as a string.
    let inner = example.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
    let text = scrub(&inner.filter(|_| kind.contains("json")).unwrap_or(example).to_string());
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
    let mut parts = items(&schema["allOf"]);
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
        || (body.is_null() && model::all(|api| api.operation_ids).any(|id| named.as_deref() == Some(id)));
    let is_model = route.method == "POST" && model::is_call(&route.path, names_a_model);
    let effect =
        if is_model { InferredEffect::Certain(Effect::Model) } else { effects::infer_from_route(&route) };
    let headers = parameters.iter().filter(|parameter| parameter["in"] == "header");
    let header = headers
        .filter_map(|header| header["name"].as_str())
        .find(|name| is_idempotency_header(&name.to_lowercase()));
    let url = format!("{}{}", base.trim_end_matches('/'), route.path);
    let idempotency_header =
        header.map(String::from).or_else(|| idempotency::known_header(&route.method, &url));
    let name = named.unwrap_or_else(|| names::endpoint_name(&route));
    DraftEndpoint { idempotency_header, ..DraftEndpoint::new(name, route, effect) }
}

/// Finds the service at this base URL or adds it, and returns its name, or `None` for a partial URL.
fn find_or_add_service(manifest: &mut DraftManifest, base: &str) -> Option<String> {
    let url = environment::parse_base_url(base)?;
    let variable = format!("{}_URL", names::service_name(&url).to_uppercase());
    let index = services::find_or_add(manifest, &[(variable, url.clone())], &url, url.path());
    Some(manifest.services[index].name.clone())
}

/// One method of one path.
struct Operation<'a> {
    method: String,
    path: &'a str,
    item: &'a Value,
    /// The operation object, or a `$ref` to it.
    body: &'a Value,
}

fn operations<'a>(document: &'a OpenApiDocument, left_out: &mut LeftOut) -> Vec<Operation<'a>> {
    let (root, mut found) = (document.root(), Vec::new());
    let mut follow = |value: &'a Value, name: &str| {
        document
            .follow(value)
            .map_err(|error| left_out.add(format!("({error})"), name))
            .unwrap_or(&Value::Null)
    };
    for table in PATH_TABLES {
        for (path, item) in entries(follow(&root[table], table)).filter(|(path, _)| !path.starts_with("x-")) {
            let item = follow(item, path);
            let methods = entries(item).filter(|(method, _)| METHODS.contains(&&*method.to_lowercase()));
            found.extend(methods.map(|(method, body)| Operation {
                method: method.to_uppercase(),
                path,
                item,
                body,
            }));
        }
    }
    for (name, _) in entries(&root["webhooks"]) {
        left_out.add("for a webhook, which the service calls and not the agent", name);
    }
    found
}

pub fn from_openapi(
    context: ImportContext,
    file: &Arc<SourceFile>,
    beside: ReadRelativeFile,
    url: Option<&str>,
    only: &[String],
) -> Result<DraftTarget, InputError> {
    let document = OpenApiDocument::read(file, beside)?;
    let scrubber = new_scrubber(context.keep, &context.source, context.scrub);
    // Scrub each example separately, or one example's password would be replaced in all the others.
    let scrub = |example: &str| {
        let mut own = new_scrubber(context.keep, "", &[]);
        own.learn_text(example);
        scrubber.text(&own.text(example))
    };
    let (mut manifest, mut left_out, mut wanted) = (context.manifest, LeftOut::default(), 0);
    // The known routes, keyed by service and shape. The value is true if this import has met the route.
    let known = manifest.endpoints.iter().map(|known| (known.service.clone(), known.route.shape()));
    let mut routes: BTreeMap<_, _> = known.map(|route| (route, false)).collect();
    let mut broken_replies = BTreeMap::<_, Vec<_>>::new();
    for Operation { method, path, item, body } in operations(&document, &mut left_out) {
        let (call, operation) = (format!("{method} {path}"), document.follow_or_null(body));
        let own_base = base_url(document.root(), [operation, item]);
        let base = url.unwrap_or(&own_base);
        let whole_url = format!("{}{path}", base.trim_end_matches('/'));
        if !is_wanted(only, &method, &whole_url) && !is_wanted(only, &method, path) {
            continue;
        }
        wanted += 1;
        let lists = [item, operation].map(|owner| document.follow_or_null(&owner["parameters"]));
        let parameters =
            Vec::from_iter(lists.into_iter().flat_map(items).map(|own| document.follow_or_null(own)));
        let route = document.follow(body).and_then(|_| paths::route(&method, &own_base, path, &parameters));
        let Ok(route) = route.map_err(|error| left_out.add(format!("({error})"), &call)) else { continue };
        if ["OPTIONS", "TRACE"].contains(&&*method) {
            left_out.add("(an agent has no use for OPTIONS or TRACE)", &call);
            continue;
        }
        let Some(service) = find_or_add_service(&mut manifest, base) else {
            // An operation may have a server that only its user knows, such as `https://{agent_url}`.
            if url.is_none() && base != base_url(document.root(), [&Value::Null; 2]) {
                left_out.add("with a server of its own that is no whole URL", &call);
                continue;
            }
            let error = InputError::new(format!("{} gives no absolute base URL for its service", file.name));
            return Err(error.hint("give one with `--url https://api.example.com/v1`"));
        };
        match routes.insert((service.clone(), route.shape()), true) {
            Some(true) => left_out.add("with the route of an earlier one, which answers instead", &call),
            Some(false) => {}
            None => {
                let mut builder = ExampleBuilder::new(&document);
                let reply = example_reply(&mut builder, operation, &scrub);
                let new = endpoint(&document, &own_base, operation, &parameters, route);
                manifest.add_endpoint(&service, DraftEndpoint { reply, ..new });
                if let Some(error) = builder.broken_ref {
                    broken_replies.entry(error.message).or_default().push(call);
                }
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
    notes.extend(manifest.guessed_effects_note());
    manifest.write_endpoints();
    rules::add_starter_rules(&mut manifest, &[]);
    notes.push("each `reply` is an example from the document, or made up from its schema; trials fit it to each request, so edit only what the agent needs to find there".into());
    Ok(DraftTarget { manifest: manifest.text(), notes, ..DraftTarget::default() })
}
