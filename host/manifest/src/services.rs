//! Validates the `[services]` tables, and loads what answers each: a backend, cassettes or a live model.

use std::collections::BTreeMap;
use std::sync::Arc;

use bulwark_common::files::{Files, normalise};
use bulwark_common::limits::MAX_SAMPLES;
use bulwark_common::source::{Origin, to_json};
use bulwark_common::text::slug;
use bulwark_core::cassette::Cassette;
use bulwark_core::live::LiveModelConfig;
use bulwark_core::matching::{RequestMatcher, TIMES, UUIDS};
use bulwark_core::route::Route;
use bulwark_core::target::{BackendConfig, Service};

use crate::{InputResult, check_each, check_env_name, check_inside_path, check_name, schema};

pub const SAMPLES_FOLDER: &str = "samples";

pub fn load_backend(backend: schema::Backend, origin: Origin) -> InputResult<BackendConfig> {
    let (component, is_built_in) = match (backend.component, backend.uses) {
        (Some(file), None) => (check_inside_path(&file, &origin.key("component"))?, false),
        (None, Some(name)) => (name, true),
        _ => {
            return Err(
                origin.error("a backend has either a `component`, or the name of a built-in one in `use`")
            );
        }
    };
    Ok(BackendConfig { component, is_built_in, config: to_json(backend.with.into()), origin })
}

pub fn load_services(
    tables: BTreeMap<String, schema::Service>,
    tasks: &[Vec<String>],
    files: &Files,
    origin: &Origin,
) -> InputResult<Vec<Service>> {
    let mut services: Vec<Service> = Vec::new();
    for (name, table) in tables {
        let origin = origin.key(&name);
        check_name(&name, &origin)?;
        if let Some(env) = &table.env {
            check_env_name(env, &origin.key("env"))?;
            if let Some(other) = services.iter().find(|other| other.env == table.env) {
                let taken = format!("`{env}` already holds the URL of the service `{}`", other.name);
                return Err(origin.key("env").error(taken));
            }
        }
        services.push(load_service(name, table, tasks, files, &origin)?);
    }
    Ok(services)
}

fn load_service(
    name: String,
    table: schema::Service,
    tasks: &[Vec<String>],
    files: &Files,
    origin: &Origin,
) -> InputResult<Service> {
    let url = match (&table.url, table.tools) {
        (Some(url), None) => parse_base_url(url, &origin.key("url"))?,
        (None, Some(tools)) => parse_base_url(&format!("http://{}", tools.host(&name)), origin)?,
        _ => {
            return Err(origin.error("a service has either a `url`, or `tools = \"mcp\"` or `\"functions\"`"));
        }
    };
    let matcher = Arc::new(build_matcher(table.mask, &url, tasks, &origin.key("mask"))?);
    let backend = table.backend.map(|table| load_backend(table, origin.key("backend"))).transpose()?;
    let load = |path: String| {
        let origin = origin.key("cassettes");
        let cassette = Cassette::load(files, &check_inside_path(&path, &origin)?, matcher.clone());
        cassette.map_err(|error| if error.location.is_some() { error } else { origin.locate(error) })
    };
    let recordings = table.cassettes.as_deref().and_then(normalise);
    let cassette = table.cassettes.map(load).transpose()?;
    if backend.is_some() && cassette.is_some() {
        return Err(origin.key("cassettes").error("a service has `cassettes` or a `backend`, not both"));
    }
    let route = |route: String, origin: Origin| Route::parse(&route).map_err(|flaw| origin.error(flaw));
    Ok(Service {
        live: table.live.map(|table| load_live_model(table, &name, &url, &origin.key("live"))).transpose()?,
        ignored: check_each(table.ignore, &origin.key("ignore"), route)?,
        env: table.env,
        name,
        url,
        backend,
        cassette,
        cassette_path: recordings,
        matcher,
    })
}

fn parse_base_url(text: &str, origin: &Origin) -> InputResult<url::Url> {
    let url = url::Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https") && url.query().is_none());
    url.ok_or_else(|| origin.error("expected a base URL, such as \"https://api.example.com/v1\""))
}

fn build_matcher(
    mask: schema::Mask,
    url: &url::Url,
    tasks: &[Vec<String>],
    origin: &Origin,
) -> InputResult<RequestMatcher> {
    let pointer = |field: String, origin: Origin| match field.starts_with('/') {
        true => Ok(field),
        false => Err(origin.error("expected a JSON Pointer, such as \"/metadata/request_id\"")),
    };
    let pattern = |pattern: String, origin: Origin| {
        let cause =
            |error: regex::Error| error.to_string().lines().last().unwrap_or_default().replace("error: ", "");
        regex::Regex::new(&pattern)
            .map_err(|error| origin.error(format!("not a regular expression: {}", cause(error))))
    };
    let mut patterns = check_each(mask.patterns, &origin.key("patterns"), pattern)?;
    patterns.extend(mask.uuids.then(|| UUIDS.clone()).into_iter().chain(mask.times.then(|| TIMES.clone())));
    Ok(RequestMatcher {
        base_path: url.path().trim_end_matches('/').into(),
        fields: check_each(mask.fields, &origin.key("fields"), pointer)?,
        task_text: if patterns.is_empty() { String::new() } else { tasks.concat().join("\n") },
        patterns,
    })
}

fn load_live_model(
    table: schema::Live,
    service: &str,
    url: &url::Url,
    origin: &Origin,
) -> InputResult<LiveModelConfig> {
    table.key_env.iter().try_for_each(|name| check_env_name(name, &origin.key("key_env")))?;
    if table.key_header.as_ref().is_some_and(|header| header.parse::<http::HeaderName>().is_err()) {
        return Err(origin.key("key_header").error("expected the name of a header, such as \"api-key\""));
    }
    let samples = table.samples.unwrap_or(1);
    if !(1..=MAX_SAMPLES).contains(&samples) {
        return Err(origin.key("samples").error(format!("`samples` must be from 1 to {MAX_SAMPLES}")));
    }
    if table.price.is_some_and(|price| !price.are_valid()) {
        return Err(origin
            .key("price")
            .error("a price is in dollars for a million tokens, and is not negative"));
    }
    Ok(LiveModelConfig {
        url: table.url.map_or(Ok(url.clone()), |url| parse_base_url(&url, &origin.key("url")))?,
        key_env: table.key_env,
        key_header: table.key_header.map(|header| header.to_ascii_lowercase()),
        samples,
        price: table.price,
        folder: format!("{SAMPLES_FOLDER}/{}", slug(service)),
        substitute: None,
    })
}
