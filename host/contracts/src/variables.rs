//! The environment variables that tools get, and those that are kept from them.

use std::collections::BTreeMap;
use std::ffi::OsString;

use bulwark_common::text::regex;
use bulwark_redact::is_secret_name;

use crate::project::Project;

/// The starts of the names of the variables that tools get. A test can read variables, so it sees no others.
const PASSED_VARIABLES: [&str; 10] =
    ["PATH", "HOME", "LANG", "XDG_", "FOUNDRY_", "DAPP_", "SVM_", "NODE_PATH", "PYTHON", "PYENV_"];

fn is_passed(name: &str) -> bool {
    PASSED_VARIABLES.iter().any(|start| name.starts_with(start))
        && !is_secret_name(name)
        && !name.contains("RPC")
}

pub fn passed_variables() -> BTreeMap<OsString, OsString> {
    std::env::vars_os().filter(|(name, _)| is_passed(&name.to_string_lossy())).collect()
}

/// Lists the variables that change Forge's configuration, such as its profile, as `NAME=value`.
pub fn forge_variables() -> Vec<String> {
    let all =
        passed_variables().into_iter().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    all.filter(|setting| ["FOUNDRY_", "DAPP_"].iter().any(|start| setting.starts_with(start))).collect()
}

/// Lists the variables that a plain `forge test` has, from the shell or from `.env`, and that the audit's tests lack.
pub fn hidden_variables(project: &Project) -> Vec<String> {
    let file = project.files.read_source(".env").map(|file| file.text.clone()).unwrap_or_default();
    let assignment = regex(r"(?m)^\s*(?:export\s+)?(\w+)\s*=");
    let in_file = assignment.captures_iter(&file).map(|found| found[1].to_owned());
    let in_shell = std::env::vars_os()
        .map(|(name, _)| name.to_string_lossy().into_owned())
        .filter(|name| !is_passed(name));
    in_file.chain(in_shell).filter(|name| !project.settings.env.contains_key(name)).collect()
}
