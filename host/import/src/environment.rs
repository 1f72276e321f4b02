//! Decides which environment variables the agent needs in a trial, where it inherits almost none.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use bulwark_common::json::items;
use bulwark_common::text::{is_listed, regex};
use bulwark_core::cassette_file::CapturedCall;
use bulwark_core::variables::{INHERITED_VARIABLES, is_proxy_variable};
use bulwark_redact::Scrubber;
use itertools::Itertools;
use regex::Regex;
use serde_json::json;
use url::Url;

use crate::manifest::DraftManifest;

/// The shortest value that is looked for in requests. A shorter one could appear by chance.
const MIN_VALUE_CHARS: usize = 6;
const SHELL_VARIABLES: &str = "PWD OLDPWD SHLVL _ TERM SHELL USER LOGNAME HOSTNAME PORT COLUMNS LINES";
const RUNTIME_VARIABLES: &str = "PYTHONPATH PYTHONHOME VIRTUAL_ENV CONDA_PREFIX PYENV_VERSION PYENV_ROOT NODE_PATH \
    NODE_OPTIONS LD_LIBRARY_PATH JAVA_HOME GEM_HOME GEM_PATH";

/// Matches one Python or JavaScript import statement, and captures its packages.
static IMPORT: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"(?:import|from|require)[ (]+["']?@?((?:[\w.]+(?: as \w+)?, *)*\w+)"#));

pub type Environment = BTreeMap<String, String>;

/// An environment variable to give the agent in a trial.
#[derive(Clone)]
pub struct AgentVariable {
    pub name: String,
    /// The value that the manifest sets. With `None`, it is passed on from Bulwark's own environment.
    pub value: Option<String>,
}

impl AgentVariable {
    pub fn add_to(&self, manifest: &mut DraftManifest) {
        match &self.value {
            Some(value) => manifest.set_if_absent(&["agent", "env", &self.name], json!(value)),
            None => manifest.extend(&["agent", "pass_env"], [json!(self.name)]),
        }
    }
}

/// Returns the first word of a name that has several: `AWS` for `AWS_RETRY_MODE`.
fn name_prefix(name: &str) -> Option<&str> {
    name.split_once('_').map(|(first, _)| first).filter(|first| !["", "BULWARK"].contains(first))
}

fn is_agent_variable(name: &str) -> bool {
    name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
        && !(INHERITED_VARIABLES.contains(&name)
            || is_proxy_variable(name)
            || is_listed(SHELL_VARIABLES, name))
}

/// Parses a service's base URL, which is HTTP and has no query and no login.
pub fn parse_base_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok()?;
    (url.scheme().starts_with("http") && url.query().is_none() && url.username().is_empty()).then_some(url)
}

/// Returns the variables that hold a base URL with nothing to scrub in it.
pub fn base_urls(environment: &Environment, scrubber: &Scrubber) -> Vec<(String, Url)> {
    let clean =
        environment.iter().filter(|(name, value)| is_agent_variable(name) && scrubber.text(value) == **value);
    clean.filter_map(|(name, value)| Some((name.clone(), parse_base_url(value)?))).collect()
}

/// Finds the variable whose whole value is this credential.
pub fn variable_holding<'a>(environment: &'a Environment, credential: &str) -> Option<&'a String> {
    let holders = environment.iter().filter(|(_, value)| value.trim() == credential).map(|(name, _)| name);
    holders.filter(|name| is_agent_variable(name)).min_by_key(|name| !name.ends_with("API_KEY"))
}

/// Adds to the manifest the variables that the agent seems to need, and returns the others. One that appeared
/// in a call or had to be scrubbed goes into `env`, and the rest go into `pass_env`.
pub fn add_needed_variables(
    manifest: &mut DraftManifest,
    environment: &Environment,
    source: &str,
    scrubber: &Scrubber,
    exchanges: &[&CapturedCall],
) -> Vec<AgentVariable> {
    let spell = |CapturedCall { origin, request, .. }: &&CapturedCall| {
        let headers = request.headers.fields().iter().map(|(_, value)| value).join("\n");
        let all = format!("{origin}{}\n{headers}\n{}\n", request.path, request.text());
        percent_encoding::percent_decode_str(&all).decode_utf8_lossy().into_owned() + &all
    };
    let sent: String = exchanges.iter().map(spell).collect();
    let was_sent = |value: &str| {
        value.len() >= MIN_VALUE_CHARS
            && sent.contains(value.trim().trim_end_matches('/'))
            && !value.starts_with('/')
    };
    let words = BTreeSet::from_iter(source.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
    // A settings class spells `RETRY_LIMIT` as `retry_limit`.
    let is_named =
        |name: &str| words.contains(name) || (name.contains('_') && words.contains(&*name.to_lowercase()));
    let agents = environment.iter().filter(|(name, _)| is_agent_variable(name));
    let all = Vec::from_iter(agents.map(|(name, value)| (name, value, was_sent(value))));
    // Libraries read variables too. Those share a prefix with an imported package or a variable in use.
    let in_use = all.iter().filter(|(name, _, is_sent)| *is_sent || is_named(name));
    let packages = IMPORT.captures_iter(source).flat_map(|import| import.extract::<1>().1[0].split(','));
    let imported =
        packages.filter_map(|package| Some(package.trim().split(['_', '.', ' ']).next()?.to_uppercase()));
    let prefixes: BTreeSet<_> =
        in_use.filter_map(|(name, ..)| name_prefix(name)).map(String::from).chain(imported).collect();
    let mut unused = Vec::new();
    let (of_services, already_passed) = (manifest.real_urls(), manifest.get(&["agent", "pass_env"]));
    for (name, value, is_sent) in all {
        let is_settled = of_services.iter().any(|(taken, _)| taken == name)
            || items(&already_passed).any(|passed| passed == name)
            || !manifest.get(&["agent", "env", name]).is_null();
        let is_needed = is_sent
            || is_named(name)
            || is_listed(RUNTIME_VARIABLES, name)
            || name_prefix(name).is_some_and(|family| prefixes.contains(family));
        let set = Some(scrubber.text(value)).filter(|scrubbed| is_sent || scrubbed != value);
        let variable = AgentVariable { name: name.clone(), value: set };
        if is_needed && !is_settled {
            variable.add_to(manifest);
        } else if !is_settled {
            unused.push(variable);
        }
    }
    unused
}
