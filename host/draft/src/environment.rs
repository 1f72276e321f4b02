//! Which variables the agent needs in a trial, where it inherits almost none.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_core::scrub::{SECRET, Scrubber, names_a_secret};
use bulwark_core::tape::Exchange;
use bulwark_wire::{INHERITED_VARIABLES, is_proxy_variable};
use serde_json::json;

use crate::Setting;

/// A shorter value could turn up in a request by chance.
pub const MIN_VALUE_CHARS: usize = 6;
const OF_THE_SHELL: &str = "PWD OLDPWD SHLVL _ TERM SHELL USER LOGNAME HOSTNAME PORT COLUMNS LINES";
const OF_THE_RUNTIME: &str = "PYTHONPATH PYTHONHOME VIRTUAL_ENV CONDA_PREFIX PYENV_VERSION PYENV_ROOT NODE_PATH \
    NODE_OPTIONS LD_LIBRARY_PATH JAVA_HOME GEM_HOME GEM_PATH";

fn is_among(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|known| known == name)
}

fn is_the_agents(name: &str) -> bool {
    name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
        && !(INHERITED_VARIABLES.contains(&name) || is_proxy_variable(name) || is_among(OF_THE_SHELL, name))
}

/// The variables that hold a base URL with nothing to scrub in it.
pub fn base_urls(environment: &BTreeMap<String, String>, scrubber: &Scrubber) -> Vec<(String, url::Url)> {
    let clean =
        environment.iter().filter(|(name, value)| is_the_agents(name) && scrubber.text(value) == **value);
    let urls = clean.filter_map(|(name, value)| Some((name.clone(), url::Url::parse(value).ok()?)));
    urls.filter(|(_, url)| {
        url.scheme().starts_with("http") && url.query().is_none() && url.username().is_empty()
    })
    .collect()
}

/// The variable whose whole value is this credential.
pub fn holding<'a>(environment: &'a BTreeMap<String, String>, credential: &str) -> Option<&'a String> {
    let holders =
        environment.iter().filter(|(name, value)| value.trim() == credential && is_the_agents(name));
    holders.map(|(name, _)| name).min_by_key(|name| !name.ends_with("API_KEY"))
}

/// Sets those that showed in a call, with stand-ins for the secret ones, and passes on the others that the source names.
pub fn add(setting: &mut Setting, scrubber: &Scrubber, exchanges: &[&Exchange]) {
    let spell = |Exchange { origin, request, .. }: &&Exchange| {
        let headers =
            request.headers.fields().iter().map(|(_, value)| value.as_str()).collect::<Vec<_>>().join("\n");
        let all =
            format!("{origin}{}\n{headers}\n{}\n", request.path, String::from_utf8_lossy(&request.body));
        percent_encoding::percent_decode_str(&all).decode_utf8_lossy().into_owned() + &all
    };
    let sent: String = exchanges.iter().map(spell).collect();
    let words = BTreeSet::from_iter(
        setting.source.split(|character: char| !character.is_ascii_alphanumeric() && character != '_'),
    );
    let (manifest, mut passed) = (&mut setting.manifest, Vec::new());
    let (of_services, already_passed) = (manifest.real_urls(), manifest.get(&["agent", "pass_env"]));
    for (name, value) in setting.environment.iter().filter(|(name, _)| is_the_agents(name)) {
        let was_sent = value.len() >= MIN_VALUE_CHARS
            && sent.contains(value.trim().trim_end_matches('/'))
            && !value.starts_with('/');
        let is_settled = of_services.iter().any(|(taken, _)| taken == name)
            || already_passed.as_array().is_some_and(|names| names.contains(&json!(name)))
            || !manifest.get(&["agent", "env", name]).is_null();
        if is_settled || !(was_sent || words.contains(name.as_str()) || is_among(OF_THE_RUNTIME, name)) {
            continue;
        }
        let is_secret = names_a_secret(name)
            && !setting.keep.contains(value)
            && (was_sent || value.len() >= MIN_VALUE_CHARS);
        let stand_in = if is_secret { SECRET.into() } else { scrubber.text(value) };
        match was_sent || stand_in != *value {
            true => manifest.offer(&["agent", "env", name], json!(stand_in)),
            false => passed.push(json!(name)),
        }
    }
    manifest.extend(&["agent", "pass_env"], passed);
}
