//! Which service a real call belongs to, and what its calls show of it.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_core::http::Request;
use bulwark_core::matching::{TIMES, UUIDS};
use bulwark_core::route::strip_base;
use bulwark_core::scrub::names_a_secret;
use bulwark_core::tape::Exchange;
use bulwark_core::target::Tools;
use serde_json::{Value, json};
use url::Url;

use crate::{Manifest, environment, names};

/// A mask for the files in a multipart body, whose boundary has become `*` by then.
pub const UPLOAD: &str = r"(?s); filename=.*?\r\n--\*";

/// Whether it is a multipart body with a file in it.
pub fn has_an_upload(request: &Request) -> bool {
    request.body.starts_with(b"--") && String::from_utf8_lossy(&request.body).contains("; filename=")
}

/// Finds the call's service, or adds it. `base_urls` are the agent's variables that hold one.
pub fn of(manifest: &mut Manifest, base_urls: &[(String, Url)], origin: &Url, path: &str) -> usize {
    let fit = |url: &Url| {
        (url.origin() == origin.origin())
            .then(|| strip_base(path, url.path().trim_end_matches('/')).map(|_| url.path().len()))
    };
    let known =
        manifest.services.iter().enumerate().filter_map(|(index, service)| Some((fit(&service.url)?, index)));
    let known = known.min_by_key(|(fit, _)| std::cmp::Reverse(*fit));
    let taken = manifest.real_urls();
    let free = base_urls.iter().filter(|(name, _)| taken.iter().all(|(taken, _)| taken != name));
    let variable = free
        .filter_map(|(name, url)| Some((fit(url)??, name, url)))
        .min_by_key(|(fit, ..)| std::cmp::Reverse(*fit));
    if let Some((_, index)) =
        known.filter(|(fit, _)| variable.is_none_or(|(closer, ..)| *fit >= Some(closer)))
    {
        return index;
    }
    let host = origin.host_str().unwrap_or_default();
    if let Some(name) = host.strip_suffix(Tools::MCP_DOMAIN) {
        // Its name is its host, so it may take no other.
        let is_free = manifest.services.iter().all(|service| service.name != name);
        let tools = is_free.then_some(Tools::Mcp);
        return manifest.add_service(
            if is_free { name.into() } else { format!("{name}-mcp") },
            origin.clone(),
            tools,
        );
    }
    let tools = (host == Tools::FUNCTIONS_HOST).then_some(Tools::Functions);
    let by_variable = variable.filter(|_| names::of_host(origin) == "local").map(|(_, name, _)| {
        let is_filler = |word: &&str| ["url", "base", "uri", "endpoint", "host"].contains(word);
        name.to_lowercase().split('_').filter(|word| !is_filler(word)).collect::<Vec<_>>().join("_")
    });
    let wanted = by_variable.filter(|name| !name.is_empty()).unwrap_or_else(|| names::of_host(origin));
    let name =
        names::unused(&wanted, "", |name| manifest.services.iter().any(|service| service.name == name));
    let index = manifest.add_service(name.clone(), variable.map_or(origin, |(.., url)| url).clone(), tools);
    manifest.set(&["services", &name, "env"], json!(variable.map(|(_, name, _)| name)));
    index
}

/// The `mask` of each origin that needs one. A time or an id varies if the agent made it up: neither `given` nor an earlier response holds it.
pub fn varying<'a>(
    exchanges: impl Iterator<Item = &'a Exchange>,
    given: &str,
) -> BTreeMap<String, BTreeMap<&'static str, bool>> {
    let found = |text: &str| {
        let kinds = [("times", &*TIMES), ("uuids", &*UUIDS)];
        let all = kinds.map(|(kind, pattern)| {
            pattern.find_iter(text).map(move |found| (kind, found.as_str().replace("\\n", "")))
        });
        all.into_iter().flatten().collect::<BTreeSet<_>>()
    };
    let (mut known, mut masks) = (found(given), BTreeMap::<_, BTreeMap<_, _>>::new());
    for Exchange { origin, request, heard, .. } in exchanges {
        let body = request
            .form()
            .map_or_else(|| String::from_utf8_lossy(&request.body).into(), |form| form.to_string());
        let sent = found(&format!(
            "{} {body}",
            percent_encoding::percent_decode_str(&request.path).decode_utf8_lossy()
        ));
        for (kind, _) in sent.difference(&known) {
            masks.entry(origin.clone()).or_default().insert(*kind, true);
        }
        // What a response only echoes is still made up.
        known.extend(found(&String::from_utf8_lossy(&heard.body)).difference(&sent).cloned());
    }
    masks
}

/// The `live` table for a model that was called like this. Null if its key is in the query, where the host puts none.
pub fn live(service: &str, call: &Exchange, environment: &BTreeMap<String, String>) -> Value {
    let (path, query) = call.request.path_and_query();
    if url::form_urlencoded::parse(query.as_bytes()).any(|(name, _)| names_a_secret(&name)) {
        return Value::Null;
    }
    // Only the agent can sign a request.
    if call.request.headers.get("authorization").is_some_and(|value| value.contains("Signature=")) {
        return Value::Null;
    }
    let carrier =
        call.request.headers.fields().iter().find(|(name, _)| names_a_secret(name) && name != "cookie");
    let Some((header, value)) = carrier else { return json!({}) };
    let credential = value.strip_prefix("Bearer ").unwrap_or(value);
    // The agent read it from somewhere else, such as a file. A local server's is a mere placeholder.
    let guess = (service != "local").then(|| format!("{}_API_KEY", names::snake(service).to_uppercase()));
    let Some(variable) = environment::holding(environment, credential).cloned().or(guess) else {
        return json!({});
    };
    match header == if path.ends_with("/messages") { "x-api-key" } else { "authorization" } {
        true => json!({"key_env": variable}),
        false => json!({"key_env": variable, "key_header": header}),
    }
}
