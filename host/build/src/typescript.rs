//! Builds TypeScript and JavaScript components with the builder in `sdk/typescript`.

use std::path::Path;

use anyhow::Result;
use bulwark_common::InputError;
use serde_json::Value;

use crate::embedded;
use crate::job::{Job, Made, nearest, succeed};
use crate::needs::{Need, command};

const SDK: &str = "sdk/typescript";
const QUIET: [&str; 2] = ["--no-audit", "--no-fund"];
const OTHER_MANAGERS: [(&str, &str); 4] =
    [("pnpm-lock.yaml", "pnpm"), ("yarn.lock", "yarn"), ("bun.lock", "bun"), ("bun.lockb", "bun")];

pub fn needs() -> [Need; 2] {
    [Need::versioned("node", &[20]), Need::versioned("npm", &[9])]
}

pub fn build(job: &Job, entry: &Path) -> Result<Made> {
    needs().into_iter().try_for_each(Need::require)?;
    let forge = job.forge;
    let name = format!("typescript-{}", embedded::fingerprint(embedded::below(SDK).map(|(_, text)| text)));
    let sdk = forge.installed(&name, "the TypeScript toolchain", |folder| {
        embedded::unpack(SDK, folder)?;
        succeed(
            command("npm").args(["ci", "--include=dev"]).args(QUIET).current_dir(folder),
            "installing the TypeScript toolchain",
        )?;
        Ok(succeed(
            command("npm").args(["run", "build"]).current_dir(folder),
            "compiling the TypeScript SDK",
        )?)
    })?;
    if let Some(package) = nearest(entry.parent().unwrap_or(entry), "package.json") {
        install_packages(job, &package)?;
    }
    job.run_builder(
        command("node").arg(sdk.join("dist/builder/main.js")),
        entry,
        &forge.tools.join("typescript-cache"),
    )
}

/// Runs `npm install`, but only if a dependency is missing, so that a working project is left as it is.
fn install_packages(job: &Job, package: &Path) -> Result<(), InputError> {
    let project = package.parent().unwrap_or(package);
    let unreadable = |error: &dyn std::fmt::Display| {
        InputError::new(format!("cannot read {}: {error}", package.display()))
    };
    let text = std::fs::read_to_string(package).map_err(|error| unreadable(&error))?;
    let manifest: Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| unreadable(&error))?;
    let mut wanted = manifest["dependencies"].as_object().into_iter().flat_map(|packages| packages.keys());
    let Some(missing) = wanted.find(|name| nearest(project, &format!("node_modules/{name}")).is_none())
    else {
        return Ok(());
    };
    if let Some((_, manager)) = OTHER_MANAGERS.iter().find(|(lock, _)| nearest(project, lock).is_some()) {
        let error = InputError::new(format!("the package `{missing}` is not installed"));
        return Err(error.hint(format!("run `{manager} install` in {}", project.display())));
    }
    (job.forge.tell)(&format!("running `npm install` in {}", project.display()));
    succeed(command("npm").arg("install").args(QUIET).current_dir(project), "`npm install`")
}
