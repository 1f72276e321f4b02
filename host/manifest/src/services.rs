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
use regex::Regex;
use url::Url;

use crate::schema;
use crate::validate::{
    InputResult, check_each, check_env_name, check_header, check_inside_path, check_name, require,
};

pub const SAMPLES_FOLDER: &str = "samples";

pub fn load_backend(backend: schema::Backend, origin: Origin) -> InputResult<BackendConfig> {
    let message = "a backend has either a `component`, or the name of a built-in one in `use`";
    let (component, is_built_in) = match (backend.component, backend.uses) {
        (Some(file), None) => (check_inside_path(&file, &origin.key("component"))?, false),
        (None, Some(name)) => (name, true),
        _ => return Err(origin.error(message)),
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
            check_unused_variable(env, &services, &origin.key("env"))?;
        }
        services.push(load_service(name, table, tasks, files, &origin)?);
    }
    Ok(services)
}

/// Checks the name of an environment variable, and that no service has taken it for its URL.
pub fn check_unused_variable(name: &str, services: &[Service], origin: &Origin) -> InputResult<()> {
    check_env_name(name, origin)?;
    let owner = services.iter().find(|service| service.env.as_deref() == Some(name));
    let Some(Service { name: owner, .. }) = owner else { return Ok(()) };
    Err(origin.error(format!("`{name}` already holds the URL of the service `{owner}`")))
}

fn load_service(
    name: String,
    table: schema::Service,
    tasks: &[Vec<String>],
    files: &Files,
    origin: &Origin,
) -> InputResult<Service> {
    let message = "a service has either a `url`, or `tools = \"mcp\"` or `\"functions\"`";
    let url = match (&table.url, table.tools) {
        (Some(url), None) => parse_base_url(url, &origin.key("url"))?,
        (None, Some(tools)) => parse_base_url(&format!("http://{}", tools.host(&name)), origin)?,
        _ => return Err(origin.error(message)),
    };
    let matcher = Arc::new(build_matcher(table.mask, &url, tasks, &origin.key("mask"))?);
    let backend = table.backend.map(|table| load_backend(table, origin.key("backend"))).transpose()?;
    let load = |path: String| {
        let origin = origin.key("cassettes");
        let cassette = Cassette::load(files, &check_inside_path(&path, &origin)?, matcher.clone());
        cassette.map_err(|error| if error.location.is_some() { error } else { origin.locate(error) })
    };
    let cassette_path = table.cassettes.as_deref().and_then(normalise);
    let cassette = table.cassettes.map(load).transpose()?;
    let has_one = backend.is_none() || cassette.is_none();
    require(has_one, &origin.key("cassettes"), "a service has `cassettes` or a `backend`, not both")?;
    let route = |route: String, origin: Origin| Route::parse(&route).map_err(|error| origin.error(error));
    let mut live = table.live.map(|table| load_live(table, &name, &url, &origin.key("live"))).transpose()?;
    Ok(Service {
        simulate: table.simulate,
        live_on_request: live.take_if(|_| table.simulate && cassette.is_some()),
        live,
        ignored: check_each(table.ignore, &origin.key("ignore"), route)?,
        env: table.env,
        name,
        url,
        backend,
        cassette,
        cassette_path,
        matcher,
    })
}

fn parse_base_url(text: &str, origin: &Origin) -> InputResult<Url> {
    let is_base = |url: &Url| matches!(url.scheme(), "http" | "https") && url.query().is_none();
    let url = Url::parse(text).ok().filter(is_base);
    url.ok_or_else(|| origin.error("expected a base URL, such as \"https://api.example.com/v1\""))
}

fn build_matcher(
    mask: schema::Mask,
    url: &Url,
    tasks: &[Vec<String>],
    origin: &Origin,
) -> InputResult<RequestMatcher> {
    let pointer = |field: String, origin: Origin| match field.starts_with('/') {
        true => Ok(field),
        false => Err(origin.error("expected a JSON Pointer, such as \"/metadata/request_id\"")),
    };
    let pattern = |pattern: String, origin: Origin| {
        // The error's earlier lines only draw the pattern, which the user is shown anyway.
        let cause = |error: String| error.lines().last().unwrap_or_default().replace("error: ", "");
        let message = |error: regex::Error| format!("not a regular expression: {}", cause(error.to_string()));
        Regex::new(&pattern).map_err(|error| origin.error(message(error)))
    };
    let mut patterns = check_each(mask.patterns, &origin.key("patterns"), pattern)?;
    if mask.uuids {
        patterns.push(UUIDS.clone());
    }
    if mask.times {
        patterns.push(TIMES.clone());
    }
    Ok(RequestMatcher {
        base_path: url.path().trim_end_matches('/').into(),
        fields: check_each(mask.fields, &origin.key("fields"), pointer)?,
        task_text: if patterns.is_empty() { String::new() } else { tasks.concat().join("\n") },
        patterns,
    })
}

fn load_live(table: schema::Live, name: &str, url: &Url, origin: &Origin) -> InputResult<LiveModelConfig> {
    if let Some(name) = &table.key_env {
        check_env_name(name, &origin.key("key_env"))?;
    }
    let key_header = check_header(table.key_header, "api-key", &origin.key("key_header"))?;
    let is_region = |region: &String| {
        !region.is_empty() && region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    require(
        table.aws_region.iter().all(is_region),
        &origin.key("aws_region"),
        "expected a region, such as \"us-east-1\"",
    )?;
    let samples = table.samples.unwrap_or(1);
    let message = format!("`samples` must be from 1 to {MAX_SAMPLES}");
    require((1..=MAX_SAMPLES).contains(&samples), &origin.key("samples"), message)?;
    let message = "a price is in dollars for a million tokens, and is not negative";
    require(table.price.is_none_or(|price| price.are_valid()), &origin.key("price"), message)?;
    Ok(LiveModelConfig {
        url: table.url.map_or(Ok(url.clone()), |url| parse_base_url(&url, &origin.key("url")))?,
        key_env: table.key_env,
        key_header,
        aws_region: table.aws_region,
        samples,
        price: table.price,
        folder: format!("{SAMPLES_FOLDER}/{}", slug(name)),
        substitute: None,
    })
}
