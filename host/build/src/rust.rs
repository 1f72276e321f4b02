//! Builds Rust components with the user's cargo if it has a Wasm target, or else with one from conda-forge.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, Result};
use bulwark_common::InputError;
use serde_json::Value;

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
    let library = stdout_of(
        command("rustc").args(["--print", "target-libdir", "--target", TARGET]).current_dir(folder),
    );
    library.is_some_and(|library| Path::new(&library).is_dir())
}

pub fn requirement(component_builder: &ComponentBuilder, folder: &Path) -> BuildRequirement {
    const NAME: &str = "Rust for Wasm";
    let cargo = BuildRequirement::program_with_version("cargo", &[1, 95]);
    if cargo.ok && has_target(folder) {
        BuildRequirement::met(NAME, format!("{}, with {TARGET}", cargo.found))
    } else if component_builder.is_installed(&fallback_name()) {
        BuildRequirement::met(NAME, component_builder.tools.join(fallback_name()).display().to_string())
    } else if cfg!(unix) && find_program("micromamba", folder).is_some() {
        BuildRequirement::met(
            NAME,
            format!("the first build installs Rust {FALLBACK_VERSION} with micromamba"),
        )
    } else if cargo.ok {
        BuildRequirement::unmet(
            NAME,
            format!("{} has no {TARGET} target", cargo.found),
            format!("rustup target add {TARGET}"),
        )
    } else {
        cargo
    }
}

/// Installs conda-forge's Rust and returns its `bin` folder, or returns `None` if the user's Rust will do.
fn fallback_toolchain(component_builder: &ComponentBuilder, folder: &Path) -> Result<Option<PathBuf>> {
    requirement(component_builder, folder).require()?;
    if BuildRequirement::program_with_version("cargo", &[1, 95]).ok && has_target(folder) {
        return Ok(None);
    }
    let toolchain =
        component_builder.ensure_installed(&fallback_name(), "a Rust with a Wasm target", |prefix| {
            let mut create = command("micromamba");
            create.args(["create", "--yes", "--channel", "conda-forge", "--prefix"]).arg(prefix);
            create
                .args([format!("rust={FALLBACK_VERSION}"), format!("rust-std-{TARGET}={FALLBACK_VERSION}")]);
            let hint = format!("or give your own Rust the target: rustup target add {TARGET}");
            Ok(run_checked(&mut create, "micromamba").map_err(|error| error.hint(hint))?)
        })?;
    Ok(Some(toolchain.join("bin")))
}

pub fn build(job: &BuildJob, manifest: &Path) -> Result<BuildOutput> {
    let folder = manifest.parent().unwrap_or(manifest);
    let fallback = fallback_toolchain(job.component_builder, folder)?;
    let user_path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths(fallback.iter().cloned().chain(std::env::split_paths(&user_path)))?;
    let cargo = |verb: &str| {
        let mut cargo =
            fallback.as_ref().map_or_else(|| command("cargo"), |bin| Command::new(bin.join("cargo")));
        cargo.args([verb, "--color", "never", "--target", TARGET]).env("PATH", &path).current_dir(folder);
        cargo
    };
    let flags = [
        "--quiet",
        "--release",
        "--lib",
        "--crate-type",
        "cdylib",
        "--message-format",
        "json-render-diagnostics",
    ];
    let mut ran = run(cargo("rustc").args(flags))?;
    let messages = String::from_utf8_lossy(&std::mem::take(&mut ran.stdout)).into_owned();
    if !ran.status.success() {
        print_output_tail(&ran);
        return Err(explain_failure(&ran, manifest).into());
    }

    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut files = messages.filter_map(|message| Some(PathBuf::from(message["filenames"][0].as_str()?)));
    let module = files.rfind(|file| file.extension().is_some_and(|found| found == "wasm"));
    let module = module.context("cargo did not say what it built")?;
    let bytes = read_component(&module)?;
    if bulwark_sim::imported_modules(&bytes).any(|name| name.starts_with("__wbindgen")) {
        let users = stdout_of(cargo("tree").args([
            "--invert",
            "wasm-bindgen",
            "--edges",
            "normal",
            "--prefix",
            "none",
        ]));
        let mut users: Vec<_> =
            users.iter().flat_map(|tree| tree.lines()).filter(|line| !line.contains(" (")).collect();
        let culprit = users.pop().and_then(|line| line.split(' ').next()).unwrap_or("wasm-bindgen");
        let message = format!("the dependency `{culprit}` cannot run in Wasm outside a browser");
        return Err(InputError::new(message).hint(NATIVE_AGENT_HINT).into());
    }
    let mut inputs = parse_dep_file(
        &std::fs::read_to_string(module.with_extension("d")).context("cargo listed no sources")?,
    );
    let manifests: Vec<_> =
        inputs.iter().filter_map(|file| find_upwards(file.parent()?, "Cargo.toml")).collect();
    inputs.extend(manifests.into_iter().chain(find_upwards(folder, "Cargo.lock")));
    // Leave out generated files, since they follow from the build script's own sources.
    inputs.retain(|file| module.parent().is_none_or(|built| !file.starts_with(built)));
    Ok(BuildOutput { bytes, inputs, warnings: Vec::new() })
}

fn explain_failure(ran: &Output, manifest: &Path) -> InputError {
    let log = String::from_utf8_lossy(&ran.stderr);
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
