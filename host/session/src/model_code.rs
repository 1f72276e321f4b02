//! Builds a patch that a model wrote. A child process does it, with no key, so that errors can go to the model.

use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_common::text::clip;
use bulwark_core::Target;
use bulwark_core::build_spec::{BuildMethod, BuildSpec, Kind, Language};
use bulwark_llm::is_key_variable;
use bulwark_manifest::build_specs;
use bulwark_native::ModelCodePolicy;
use bulwark_redact::{is_secret_name, without_secrets};
use bulwark_report::terminal;
use bulwark_runner::Edits;
use bulwark_sandbox::{Isolation, PrivateFolders, Program, Settings, best_isolation, run_to_end};

use crate::machine::{cache_dir, own_program};
use crate::options::SessionOptions;

const BUILD_LIMIT: Duration = Duration::from_secs(30 * 60);
const LOG_CHARS: usize = 4_000;
const SCRIPT_EXTENSIONS: [&str; 7] = ["py", "ts", "mts", "tsx", "js", "mjs", "jsx"];

pub fn policy(options: &SessionOptions) -> Result<ModelCodePolicy> {
    if !options.run_model_code {
        return Ok(ModelCodePolicy::Refused);
    }
    match best_isolation(&own_program()?) {
        Ok(isolation) => Ok(ModelCodePolicy::Allowed(isolation)),
        Err(cause) if options.allow_network => {
            terminal::warn(&format!(
                "nothing is isolated ({cause}), so code that a model wrote runs with all your rights"
            ));
            Ok(ModelCodePolicy::Allowed(Isolation::None))
        }
        Err(cause) => {
            let message = format!(
                "nothing can be isolated here ({cause}), so a model's code would run with all your rights"
            );
            let hint =
                "leave out `--run-model-code`; or, on a machine with nothing to lose, add `--allow-network`";
            bail!(InputError::new(message).hint(hint))
        }
    }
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

/// Reads a build's log to its end. Returns `None` if that takes longer than the limit.
fn read_log(mut stderr: impl Read + Send + 'static) -> Option<Vec<u8>> {
    let (done, log) = mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = stderr.read_to_end(&mut bytes);
        done.send(bytes)
    });
    log.recv_timeout(BUILD_LIMIT).ok()
}

/// Runs a build, and returns whether it succeeded and its log, or `None` if it was killed at the time limit.
fn run_build(program: &Program, workspace: &Path, isolation: Isolation) -> Result<Option<(bool, Vec<u8>)>> {
    let (own, folder) = (Path::new(&program.command[0]), workspace.canonicalize()?);
    if isolation == Isolation::None {
        let mut command = Command::new(own);
        command
            .args(&program.command[1..])
            .current_dir(workspace)
            .env_clear()
            .envs(program.environment.clone());
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let log = read_log(child.stderr.take().expect("piped"));
        if log.is_none() {
            child.kill()?;
        }
        let has_succeeded = child.wait()?.success();
        return Ok(log.map(|log| (has_succeeded, log)));
    }
    let private =
        PrivateFolders::hiding_all_but(&program.command[0], &[own, &cache_dir().unwrap_or_default()]);
    let (kept, workdir) = (vec![folder.clone()], folder.clone());
    let settings = Settings { isolation, folder, workdir, kept, private, ..Settings::default() };
    let output = run_to_end(own, &settings, program, BUILD_LIMIT)?;
    Ok(output.map(|output| (output.status.success(), output.stderr)))
}

pub fn build(workspace: &Path, spec: &BuildSpec, edits: &Edits, policy: ModelCodePolicy) -> Result<()> {
    let is_native = !(only_reads_scripts(spec) && edits.keys().all(|path| is_script(path)));
    let isolation = match policy {
        _ if !is_native => Isolation::None,
        ModelCodePolicy::Allowed(isolation) => isolation,
        ModelCodePolicy::Refused => {
            bail!(InputError::new(
                "building it could run its code outside Wasm, which takes `--run-model-code`"
            ))
        }
    };
    terminal::note(&format!("building {} with the model's patch", spec.component));
    let is_withheld = |name: &str| {
        is_key_variable(name) || (is_native && (is_secret_name(name) || name == "CARGO_TARGET_DIR"))
    };
    let mut environment =
        Vec::from_iter(std::env::vars_os().filter(|(name, _)| !is_withheld(&name.to_string_lossy())));
    environment.push(("NO_COLOR".into(), "1".into()));
    if isolation != Isolation::None {
        environment.push(("CARGO_NET_OFFLINE".into(), "true".into()));
    }
    let command = vec![own_program()?.to_string_lossy().into(), "build".into(), "--agent-only".into()];
    let cause = match run_build(&Program { command, environment }, workspace, isolation)? {
        Some((true, _)) => return Ok(()),
        Some((false, log)) => {
            let log = String::from_utf8_lossy(&log).replace(&format!("{}/", workspace.display()), "");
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
