//! Builds Rust components with the user's cargo if it has a Wasm target, or else with one from conda-forge.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, Result};
use bulwark_common::InputError;
use bulwark_manifest::wasm::imported_modules;
use serde::Deserialize;

use crate::ComponentBuilder;
use crate::job::{BuildJob, BuildOutput, find_upwards, print_output_tail, read_component, run, run_checked};
use crate::requirements::{BuildRequirement, command, find_program, stdout_of};

const TARGET: &str = "wasm32-unknown-unknown";
/// The Rust version to install. `scripts/build-components` has the same one, and shares the installation.
const FALLBACK_VERSION: &str = "1.96.0";
const NATIVE_AGENT_HINT: &str =
    "drop it or turn off the feature that needs it, or run the agent natively, with `command` under [agent]";

fn fallback_name() -> String {
    format!("rust-{FALLBACK_VERSION}")
}

/// Whether the user's Rust has the Wasm target. It asks in `folder`, which may have a `rust-toolchain.toml`.
fn has_target(folder: &Path) -> bool {
    let arguments = ["--print", "target-libdir", "--target", TARGET];
    let library = stdout_of(command("rustc").args(arguments).current_dir(folder));
    library.is_some_and(|library| Path::new(&library).is_dir())
}

pub fn requirement(builder: &ComponentBuilder, folder: &Path) -> BuildRequirement {
    const NAME: &str = "Rust for Wasm";
    let cargo = BuildRequirement::program_with_version("cargo", &[1, 95]);
    let found = if cargo.ok && has_target(folder) {
        format!("{}, with {TARGET}", cargo.found)
    } else if builder.is_installed(&fallback_name()) {
        builder.tools.join(fallback_name()).display().to_string()
    } else if cfg!(unix) && find_program("micromamba", folder).is_some() {
        format!("the first build installs Rust {FALLBACK_VERSION} with micromamba")
    } else if cargo.ok {
        let found = format!("{} has no {TARGET} target", cargo.found);
        return BuildRequirement::unmet(NAME, found, format!("rustup target add {TARGET}"));
    } else {
        return cargo;
    };
    BuildRequirement::met(NAME, found)
}

/// Installs conda-forge's Rust and returns its `bin` folder, or returns `None` if the user's Rust will do.
fn fallback_toolchain(builder: &ComponentBuilder, folder: &Path) -> Result<Option<PathBuf>> {
    requirement(builder, folder).require()?;
    if BuildRequirement::program_with_version("cargo", &[1, 95]).ok && has_target(folder) {
        return Ok(None);
    }
    let toolchain = builder.ensure_installed(&fallback_name(), "a Rust with a Wasm target", |prefix| {
        let mut create = command("micromamba");
        create.args(["create", "--yes", "--channel", "conda-forge", "--prefix"]).arg(prefix);
        create.args([format!("rust={FALLBACK_VERSION}"), format!("rust-std-{TARGET}={FALLBACK_VERSION}")]);
        let hint = format!("or give your own Rust the target: rustup target add {TARGET}");
        Ok(run_checked(&mut create, "micromamba").map_err(|error| error.hint(hint))?)
    })?;
    Ok(Some(toolchain.join("bin")))
}

/// The message in which cargo says what it has built.
#[derive(Deserialize)]
struct Artifact {
    filenames: Vec<PathBuf>,
}

pub fn build(job: &BuildJob, manifest: &Path) -> Result<BuildOutput> {
    let folder = manifest.parent().unwrap_or(manifest);
    let fallback = fallback_toolchain(job.builder, folder)?;
    let user_path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths(fallback.iter().cloned().chain(std::env::split_paths(&user_path)))?;
    let cargo = |verb: &str| {
        let mut cargo =
            fallback.as_ref().map_or_else(|| command("cargo"), |bin| Command::new(bin.join("cargo")));
        cargo.args([verb, "--color", "never", "--target", TARGET]).env("PATH", &path).current_dir(folder);
        cargo
    };
    let flags = "--quiet --release --lib --crate-type cdylib --message-format json-render-diagnostics";
    let mut output = run(cargo("rustc").args(flags.split(' ')))?;
    let messages = String::from_utf8_lossy(&std::mem::take(&mut output.stdout)).into_owned();
    if !output.status.success() {
        print_output_tail(&output);
        return Err(explain_failure(&output, manifest).into());
    }

    let artifacts = messages.lines().filter_map(|line| serde_json::from_str::<Artifact>(line).ok());
    let mut files = artifacts.filter_map(|artifact| artifact.filenames.into_iter().next());
    let module = files.rfind(|file| file.extension().is_some_and(|found| found == "wasm"));
    let module = module.context("cargo did not say what it built")?;
    let bytes = read_component(&module)?;
    if imported_modules(&bytes).any(|name| name.starts_with("__wbindgen")) {
        let tree =
            stdout_of(cargo("tree").args("--invert wasm-bindgen --edges normal --prefix none".split(' ')));
        let user = tree.iter().flat_map(|tree| tree.lines()).rfind(|line| !line.contains(" ("));
        let culprit = user.and_then(|line| line.split(' ').next()).unwrap_or("wasm-bindgen");
        let message = format!("the dependency `{culprit}` cannot run in Wasm outside a browser");
        return Err(InputError::new(message).hint(NATIVE_AGENT_HINT).into());
    }
    let rule = std::fs::read_to_string(module.with_extension("d")).context("cargo listed no sources")?;
    let mut inputs = parse_dep_file(&rule);
    let manifests: Vec<_> =
        inputs.iter().filter_map(|file| find_upwards(file.parent()?, "Cargo.toml")).collect();
    inputs.extend(manifests.into_iter().chain(find_upwards(folder, "Cargo.lock")));
    // Leave out generated files, since they follow from the build script's own sources.
    inputs.retain(|file| module.parent().is_none_or(|built| !file.starts_with(built)));
    Ok(BuildOutput { bytes, inputs, warnings: Vec::new() })
}

fn explain_failure(output: &Output, manifest: &Path) -> InputError {
    let log = String::from_utf8_lossy(&output.stderr);
    let manifest = std::fs::read_to_string(manifest).ok().and_then(|text| text.parse::<toml::Table>().ok());
    let own = manifest.as_ref().and_then(|manifest| manifest.get("package")?.get("name")?.as_str());
    let culprit = ["could not compile `", "failed to run custom build command for `"]
        .iter()
        .find_map(|start| log.split_once(start)?.1.split(['`', ' ']).next());
    match culprit {
        Some(name) if Some(name) != own => {
            InputError::new(format!("the dependency `{name}` does not build for Wasm"))
                .hint(NATIVE_AGENT_HINT)
        }
        _ if log.contains("no library targets") => InputError::new("the crate has no library to build")
            .hint("call `export_agent!` in src/lib.rs, or build the program for WASI with a `command`"),
        _ => InputError::new("cargo failed; its output is above"),
    }
}

/// Parses the inputs of a Makefile rule, as cargo writes one: `output: first second\ file`.
fn parse_dep_file(rule: &str) -> Vec<PathBuf> {
    let files =
        rule.lines().next().and_then(|line| line.split_once(": ")).unwrap_or_default().1.replace("\\ ", "\0");
    files.split(' ').map(|file| file.replace('\0', " ").into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dep_file_may_escape_spaces() {
        let files = parse_dep_file("/out/a.wasm: /src/lib.rs /my\\ code/b.rs\n\n/src/lib.rs:\n");
        assert_eq!(files, ["/src/lib.rs", "/my code/b.rs"].map(PathBuf::from));
    }

    #[test]
    fn a_failure_names_the_dependency() {
        let explain = |log: &str| {
            let output = Output { status: Default::default(), stdout: Vec::new(), stderr: log.into() };
            explain_failure(&output, Path::new("absent/Cargo.toml")).message
        };
        assert_eq!(
            explain("error: could not compile `mio` (lib)"),
            "the dependency `mio` does not build for Wasm"
        );
        assert_eq!(explain("error: no library targets found"), "the crate has no library to build");
        assert_eq!(explain("error: other"), "cargo failed; its output is above");
    }
}
