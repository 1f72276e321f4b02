//! Makes names for services and endpoints that a CEL rule can use without quotes.

use std::sync::LazyLock;

use bulwark_common::text::{is_listed, regex};
use bulwark_core::route::Route;
use itertools::Itertools;
use regex::Regex;

const MAX_CHARS: usize = 60;
/// Names that cannot be used: CEL's keywords, and the selectors of `on`.
const RESERVED: &str = "as break const continue else false for function if import in let loop namespace null package \
    return true var void while any task read write";
const HOST_FILLERS: [&str; 9] = ["api", "www", "app", "rest", "co", "com", "org", "net", "example"];

pub fn is_version(segment: &str) -> bool {
    static VERSION: LazyLock<Regex> = LazyLock::new(|| regex("^v[0-9]{1,2}(?:[.][0-9]+)?(?:[a-z]+[0-9]?)?$"));
    VERSION.is_match(segment)
}

/// Converts text to snake case. The result may be empty.
pub fn snake_case(text: &str) -> String {
    let mut spaced = String::new();
    for (previous, character) in " ".chars().chain(text.chars()).zip(text.chars()) {
        if character.is_ascii_uppercase() && previous.is_ascii_lowercase() {
            spaced.push(' ');
        }
        spaced.push(if character.is_ascii_alphanumeric() { character.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().join("_").chars().take(MAX_CHARS).collect()
}

pub fn singular(word: &str) -> String {
    let ends_in = |endings: [&str; 3]| endings.iter().any(|ending| word.ends_with(ending));
    match word.strip_suffix("ies") {
        Some(stem) => format!("{stem}y"),
        None if ends_in(["ss", "us", "is"]) => word.into(),
        None if ends_in(["sses", "xes", "ches"]) => word[..word.len() - 2].into(),
        None => word.strip_suffix('s').unwrap_or(word).into(),
    }
}

/// Returns `wanted` if it is free and valid in a rule. Otherwise adds `owner` before it, then a number after.
pub fn unique_name(wanted: &str, owner: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let is_valid =
        |name: &str| name.starts_with(|c: char| c.is_ascii_alphabetic()) && !is_listed(RESERVED, name);
    let longer = snake_case(&format!("{owner} {wanted}"));
    let prefix = if longer.starts_with(char::is_alphabetic) { "" } else { "x" };
    let numbered = (2..).map(|number| format!("{prefix}{longer}_{number}"));
    let mut candidates = [wanted.to_owned(), longer.clone()].into_iter().chain(numbered);
    candidates.find(|name| is_valid(name) && !is_taken(name)).expect("numbers do not run out")
}

/// Names a service after its host: `stripe` for api.stripe.com.
pub fn service_name(url: &url::Url) -> String {
    let Some(domain) = url.domain().filter(|domain| *domain != "localhost") else { return "local".into() };
    let mut labels = domain.rsplit('.').skip(usize::from(domain.contains('.')));
    snake_case(labels.find(|label| !HOST_FILLERS.contains(label)).unwrap_or("api"))
}

/// Names an endpoint after its route: `create_refund` for POST /v1/refunds.
pub fn endpoint_name(route: &Route) -> String {
    let is_word = |literal: &&str| !is_version(literal) && *literal != "api";
    let stem = |literal: &str| snake_case(literal.split('.').next().unwrap_or(literal));
    let words: Vec<_> = route.literals().filter(is_word).map(stem).filter(|word| !word.is_empty()).collect();
    let (last, before) =
        words.split_last().map_or(("root", None), |(last, rest)| (last.as_str(), rest.last()));
    let is_of_one =
        route.path.trim_end_matches('/').rsplit('/').next().is_some_and(|part| part.contains('{'));
    let (one, is_plural) = (singular(last), singular(last) != last);
    // A custom verb, as in /orders/{id}:cancel, starts the name.
    if let Some((_, verb)) = route.path.rsplit_once("}:").filter(|(_, verb)| !verb.contains('/')) {
        return format!("{}_{one}", snake_case(verb));
    }
    match route.method.as_str() {
        "GET" if is_plural && !is_of_one => format!("list_{last}"),
        "POST" if is_plural && !is_of_one => format!("create_{one}"),
        "POST" if !is_of_one => before.map_or(one, |owner| format!("{last}_{}", singular(owner))),
        "POST" | "PUT" | "PATCH" => format!("update_{one}"),
        method => format!("{}_{one}", method.to_lowercase()),
    }
}
