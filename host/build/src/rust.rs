//! Builds Rust components with the user's cargo if it has a Wasm target, or else with one from conda-forge.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, Result};
use bulwark_common::InputError;
use serde_json::Value;

use crate::Forge;
use crate::job::{Job, Made, nearest, read_component, run, show, succeed};
use crate::needs::{Need, command, locate, output};

const TARGET: &str = "wasm32-unknown-unknown";
/// The Rust version to install. `scripts/build-components` has the same one, and shares the installation.
const SPARE_VERSION: &str = "1.96.0";
const NATIVE_PATH: &str =
    "drop it or turn off the feature that needs it, or run the agent natively, with `command` under [agent]";

fn spare_name() -> String {
    format!("rust-{SPARE_VERSION}")
}

/// Whether the user's Rust has the Wasm target. It asks in `folder`, which may have a `rust-toolchain.toml`.
fn has_target(folder: &Path) -> bool {
    let library =
        output(command("rustc").args(["--print", "target-libdir", "--target", TARGET]).current_dir(folder));
    library.is_some_and(|library| Path::new(&library).is_dir())
}

pub fn need(forge: &Forge, folder: &Path) -> Need {
    const NAME: &str = "Rust for Wasm";
    let cargo = Need::versioned("cargo", &[1, 95]);
    if cargo.ok && has_target(folder) {
        Need::met(NAME, format!("{}, with {TARGET}", cargo.found))
    } else if forge.has(&spare_name()) {
        Need::met(NAME, forge.tools.join(spare_name()).display().to_string())
    } else if cfg!(unix) && locate("micromamba", folder).is_some() {
        Need::met(NAME, format!("the first build installs Rust {SPARE_VERSION} with micromamba"))
    } else if cargo.ok {
        Need::unmet(
            NAME,
            format!("{} has no {TARGET} target", cargo.found),
            format!("rustup target add {TARGET}"),
        )
    } else {
        cargo
    }
}

/// Installs conda-forge's Rust and returns its `bin` folder, or returns `None` if the user's Rust will do.
fn spare_toolchain(forge: &Forge, folder: &Path) -> Result<Option<PathBuf>> {
    need(forge, folder).require()?;
    if Need::versioned("cargo", &[1, 95]).ok && has_target(folder) {
        return Ok(None);
    }
    let toolchain = forge.installed(&spare_name(), "a Rust with a Wasm target", |prefix| {
        let mut create = command("micromamba");
        create.args(["create", "--yes", "--channel", "conda-forge", "--prefix"]).arg(prefix);
        create.args([format!("rust={SPARE_VERSION}"), format!("rust-std-{TARGET}={SPARE_VERSION}")]);
        let hint = format!("or give your own Rust the target: rustup target add {TARGET}");
        Ok(succeed(&mut create, "micromamba").map_err(|error| error.hint(hint))?)
    })?;
    Ok(Some(toolchain.join("bin")))
}

pub fn build(job: &Job, manifest: &Path) -> Result<Made> {
    let folder = manifest.parent().unwrap_or(manifest);
    let spare = spare_toolchain(job.forge, folder)?;
    let theirs = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths(spare.iter().cloned().chain(std::env::split_paths(&theirs)))?;
    let cargo = |verb: &str| {
        let mut cargo =
            spare.as_ref().map_or_else(|| command("cargo"), |bin| Command::new(bin.join("cargo")));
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
        show(&ran);
        return Err(failure(&ran, manifest).into());
    }

    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut files = messages.filter_map(|message| Some(PathBuf::from(message["filenames"][0].as_str()?)));
    let module = files.rfind(|file| file.extension().is_some_and(|found| found == "wasm"));
    let module = module.context("cargo did not say what it built")?;
    let bytes = read_component(&module)?;
    if bulwark_sim::imported_modules(&bytes).any(|name| name.starts_with("__wbindgen")) {
        let users =
            output(cargo("tree").args(["--invert", "wasm-bindgen", "--edges", "normal", "--prefix", "none"]));
        let mut users: Vec<_> =
            users.iter().flat_map(|tree| tree.lines()).filter(|line| !line.contains(" (")).collect();
        let culprit = users.pop().and_then(|line| line.split(' ').next()).unwrap_or("wasm-bindgen");
        let message = format!("the dependency `{culprit}` cannot run in Wasm outside a browser");
        return Err(InputError::new(message).hint(NATIVE_PATH).into());
    }
    let mut inputs = dependencies(
        &std::fs::read_to_string(module.with_extension("d")).context("cargo listed no sources")?,
    );
    let manifests: Vec<_> = inputs.iter().filter_map(|file| nearest(file.parent()?, "Cargo.toml")).collect();
    inputs.extend(manifests.into_iter().chain(nearest(folder, "Cargo.lock")));
    // Leave out generated files, since they follow from the build script's own sources.
    inputs.retain(|file| module.parent().is_none_or(|built| !file.starts_with(built)));
    Ok(Made { bytes, inputs, warnings: Vec::new() })
}

fn failure(ran: &Output, manifest: &Path) -> InputError {
    let log = String::from_utf8_lossy(&ran.stderr);
    let manifest = std::fs::read_to_string(manifest).ok().and_then(|text| text.parse::<toml::Table>().ok());
    let own = manifest.as_ref().and_then(|manifest| manifest.get("package")?.get("name")?.as_str());
    let culprit = ["could not compile `", "failed to run custom build command for `"]
        .iter()
        .find_map(|start| log.split_once(start)?.1.split(['`', ' ']).next());
    match culprit {
        Some(name) if Some(name) != own => {
            InputError::new(format!("the dependency `{name}` does not build for Wasm")).hint(NATIVE_PATH)
        }
        _ if log.contains("no library targets") => InputError::new("the crate has no library to build")
            .hint("call `export_agent!` in src/lib.rs, or build the program for WASI with a `command`"),
        _ => InputError::new("cargo failed; its output is above"),
    }
}

/// Parses the inputs of a Makefile rule, as cargo writes one: `output: first second\ file`.
fn dependencies(rule: &str) -> Vec<PathBuf> {
    let files =
        rule.lines().next().and_then(|line| line.split_once(": ")).unwrap_or_default().1.replace("\\ ", "\0");
    files.split(' ').map(|file| file.replace('\0', " ").into()).collect()
}
