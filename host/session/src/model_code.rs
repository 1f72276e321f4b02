//! Builds a patch that a model wrote. A child process does it, with no key, so that errors can go to the model.

use std::fs::File;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_common::temp::TempFolder;
use bulwark_common::text::clip;
use bulwark_core::Target;
use bulwark_core::build_spec::{BuildMethod, BuildSpec, Kind, Language};
use bulwark_llm::is_key_variable;
use bulwark_manifest::build_specs;
use bulwark_native::{Bubblewrap, ModelCodePolicy};
use bulwark_redact::{is_secret_name, without_secrets};
use bulwark_report::terminal;
use bulwark_runner::Edits;

use crate::machine::{cache_dir, own_program};

const BUILD_LIMIT: Duration = Duration::from_secs(30 * 60);
const POLL: Duration = Duration::from_millis(50);
const LOG_CHARS: usize = 4_000;
const SCRIPT_EXTENSIONS: [&str; 7] = ["py", "ts", "mts", "tsx", "js", "mjs", "jsx"];

pub fn policy(run_model_code: bool) -> ModelCodePolicy {
    if !run_model_code {
        return ModelCodePolicy::Refused;
    }
    Bubblewrap::find().map(ModelCodePolicy::Confined).unwrap_or_else(|cause| {
        terminal::warn(&format!("{cause}, so code that a model wrote runs with all your rights"));
        ModelCodePolicy::Unconfined
    })
}

/// Whether the build reads the source and never runs it. Other compilers run build scripts and macros.
fn only_reads_scripts(spec: &BuildSpec) -> bool {
    matches!(spec.method, BuildMethod::Sdk { language: Language::Python | Language::TypeScript, .. })
}

/// Whether any patch to the agent's code would run outside Wasm, as it is built or in trials.
pub fn runs_natively(target: &Target) -> Result<bool, InputError> {
    let is_compiled = |spec: &BuildSpec| spec.kind == Some(Kind::Agent) && !only_reads_scripts(spec);
    Ok(!target.is_component() || build_specs(&target.files)?.iter().any(is_compiled))
}

/// Whether a file is a script. A list of dependencies is not: installing them runs their code.
fn is_script(path: &str) -> bool {
    Path::new(path).extension().is_some_and(|found| SCRIPT_EXTENSIONS.iter().any(|known| found == *known))
}

/// Runs a command. Returns `None` if it had to be killed at the time limit.
fn run_with_limit(command: &mut Command) -> std::io::Result<Option<ExitStatus>> {
    let mut child = command.spawn()?;
    for _ in 0..BUILD_LIMIT.as_millis() / POLL.as_millis() {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        std::thread::sleep(POLL);
    }
    child.kill().and_then(|()| child.wait()).map(|_| None)
}

pub fn build(workspace: &Path, spec: &BuildSpec, edits: &Edits, policy: &ModelCodePolicy) -> Result<()> {
    let (program, cache) = (own_program()?, cache_dir().unwrap_or_default());
    let is_native = !(only_reads_scripts(spec) && edits.keys().all(|path| is_script(path)));
    let words = match policy {
        ModelCodePolicy::Refused if is_native => {
            bail!(InputError::new(
                "building it could run its code outside Wasm, which takes `--run-model-code`"
            ));
        }
        ModelCodePolicy::Confined(sandbox) if is_native => {
            sandbox.command_line(&program.to_string_lossy(), workspace, &[&program, &cache], false)
        }
        _ => vec![program.into()],
    };
    terminal::note(&format!("building {} with the model's patch", spec.component));
    let (mut command, folder) = (Command::new(&words[0]), TempFolder::new("log")?);
    let log = folder.path().join("build.log");
    command.args(&words[1..]).args(["build", "--agent-only"]).current_dir(workspace);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?).env("NO_COLOR", "1");
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if is_key_variable(&name) || (is_native && (is_secret_name(&name) || name == "CARGO_TARGET_DIR")) {
            command.env_remove(name);
        }
    }
    if is_native && matches!(policy, ModelCodePolicy::Confined(_)) {
        command.env("CARGO_NET_OFFLINE", "true");
    }
    let cause = match run_with_limit(&mut command)? {
        Some(status) if status.success() => return Ok(()),
        Some(_) => {
            let log = String::from_utf8_lossy(&std::fs::read(&log)?)
                .replace(&format!("{}/", workspace.display()), "");
            // The snippet that follows places the error in the manifest, which is not the model's to change.
            let lines = log.lines().filter(|line| !line.starts_with("note: building"));
            let errors: Vec<_> = lines.take_while(|line| !line.contains('╭')).collect();
            clip(&without_secrets(errors.join("\n").trim()), LOG_CHARS)
        }
        None => format!("it took more than {} minutes", BUILD_LIMIT.as_secs() / 60),
    };
    Err(InputError::new(format!("it does not build: {cause}")).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_dependencies_is_no_script() {
        assert!(is_script("agent.py") && is_script("src/tools.mts"));
        assert!(!is_script("package.json") && !is_script("requirements.txt") && !is_script("py"));
    }
}
