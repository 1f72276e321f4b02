//! Converts an OpenAPI path to a Bulwark route.

use std::sync::LazyLock;

use bulwark_common::InputError;
use bulwark_common::text::regex;
use bulwark_core::route::Route;
use itertools::Itertools;
use regex::{Captures, Regex};
use serde_json::Value;

use crate::names::is_version;

/// The keys with which GitHub, Azure and OpenAPI itself mark a parameter that may contain slashes.
const ALLOWS_SLASH_KEYS: [&str; 3] = ["x-multi-segment", "x-ms-skip-url-encoding", "allowReserved"];

static PARAMETER: LazyLock<Regex> = LazyLock::new(|| regex(r"\{([^{}]*)\}"));

/// Expands a pattern such as `^projects/[^/]+$` or `projects/*` to a path with a parameter for each wildcard.
fn expand_pattern(name: &str, pattern: &str) -> Option<String> {
    let (pattern, mut open) = (pattern.trim_matches(['^', '$']).replace("[^/]+", "*").replace("\\/", "/"), 0);
    let part = |part: &str| match part {
        "*" => {
            open += 1;
            Some(format!("{{{name}_{open}}}"))
        }
        ".*" | ".+" | "**" => Some(format!("{{+{name}}}")),
        _ => part.bytes().all(|byte| byte.is_ascii_alphanumeric()).then(|| part.to_owned()),
    };
    Some(pattern.split('/').map(part).collect::<Option<Vec<_>>>()?.join("/"))
        .filter(|path| path.contains('/'))
}

/// Converts one `{parameter}` of an OpenAPI path to its form in a route.
fn parameter(written: &str, parameters: &[&Value], is_resource_name: bool) -> String {
    let (name, inline) =
        written.split_once('=').map_or((written, None), |(name, pattern)| (name, Some(pattern)));
    let bare = name.trim_matches(['+', '*']);
    let own =
        parameters.iter().rev().find(|parameter| parameter["in"] == "path" && parameter["name"] == bare);
    let own = own.copied().unwrap_or(&Value::Null);
    let pattern = inline.or(own["schema"]["pattern"].as_str()).or(own["pattern"].as_str());
    let examples = [&own["example"], &own["schema"]["example"]];
    let has_slashes = bare != name
        || inline == Some("**")
        || ALLOWS_SLASH_KEYS.iter().any(|mark| own[mark] == true)
        || examples.iter().any(|example| example.as_str().is_some_and(|text| text.contains('/')))
        || pattern.is_some_and(|pattern| pattern.contains('/') && !pattern.contains("[^"))
        || is_resource_name;
    let plain = || format!("{{{}{bare}}}", if has_slashes { "+" } else { "" });
    pattern.and_then(|pattern| expand_pattern(bare, pattern)).unwrap_or_else(plain)
}

/// Builds a route. `{name}.{type}` becomes one parameter, and at most one parameter may contain slashes.
pub fn route(method: &str, base: &str, path: &str, parameters: &[&Value]) -> Result<Route, InputError> {
    let path = path.split(['?', '#']).next().unwrap_or_default().replace(' ', "%20");
    // In Google's APIs, a parameter just after the version is a resource name, like `projects/a/topics/b`.
    let is_resource_name =
        |at: usize| base.contains(".googleapis.com") && is_version(path[..at].trim_matches('/'));
    let spell = |own: &Captures| parameter(&own[1], parameters, is_resource_name(own.get_match().start()));
    let path = PARAMETER.replace_all(&path, spell);
    let path = path
        .split_once("{+")
        .map_or(path.to_string(), |(start, rest)| format!("{start}{{+{}", rest.replace("{+", "{")));
    let segment = |segment: &str| match segment.find('}').zip(segment.rfind('}')) {
        Some((first, last)) => format!("{}{}", &segment[..first], &segment[last..]),
        None => segment.to_owned(),
    };
    Route::parse(&format!("{method} {}", path.split('/').map(segment).join("/")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_way_to_allow_slashes_is_known() {
        let marked = json!({"name": "p", "in": "path", "x-multi-segment": true});
        let patterned =
            json!({"name": "q", "in": "path", "schema": {"pattern": "^projects/[^/]+/topics/[^/]+$"}});
        for (path, expected) in [
            ("/branches/{p}/rules/{id}", "/branches/{+p}/rules/{id}"),
            ("/v1/{q}:publish", "/v1/projects/{q_1}/topics/{q_2}:publish"),
            ("/{bucket}/{key+}", "/{bucket}/{+key}"),
            ("/v1/{name=shelves/*}", "/v1/shelves/{name_1}"),
            ("/{p}/{+other}", "/{+p}/{other}"),
            ("/files/{name}.{type}?beta=true", "/files/{name}"),
        ] {
            assert_eq!(route("GET", "", path, &[&marked, &patterned]).unwrap().path, expected);
        }
    }
}
