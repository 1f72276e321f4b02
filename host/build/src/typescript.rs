//! Builds TypeScript and JavaScript components with the builder in `sdk/typescript`.

use std::path::Path;

use anyhow::Result;
use bulwark_common::InputError;
use serde_json::Value;

use crate::embedded;
use crate::job::{BuildJob, BuildOutput, find_upwards, run_checked};
use crate::requirements::{BuildRequirement, command};

const SDK: &str = "sdk/typescript";
const QUIET: [&str; 2] = ["--no-audit", "--no-fund"];
const OTHER_MANAGERS: [(&str, &str); 4] =
    [("pnpm-lock.yaml", "pnpm"), ("yarn.lock", "yarn"), ("bun.lock", "bun"), ("bun.lockb", "bun")];

pub fn requirements() -> [BuildRequirement; 2] {
    [
        BuildRequirement::program_with_version("node", &[20]),
        BuildRequirement::program_with_version("npm", &[9]),
    ]
}

pub fn build(job: &BuildJob, entry: &Path) -> Result<BuildOutput> {
    requirements().into_iter().try_for_each(BuildRequirement::require)?;
    let component_builder = job.component_builder;
    let name =
        format!("typescript-{}", embedded::short_hash(embedded::files_under(SDK).map(|(_, text)| text)));
    let sdk = component_builder.ensure_installed(&name, "the TypeScript toolchain", |folder| {
        embedded::unpack(SDK, folder)?;
        run_checked(
            command("npm").args(["ci", "--include=dev"]).args(QUIET).current_dir(folder),
            "installing the TypeScript toolchain",
        )?;
        Ok(run_checked(
            command("npm").args(["run", "build"]).current_dir(folder),
            "compiling the TypeScript SDK",
        )?)
    })?;
    if let Some(package) = find_upwards(entry.parent().unwrap_or(entry), "package.json") {
        install_packages(job, &package)?;
    }
    job.run_builder(
        command("node").arg(sdk.join("dist/builder/main.js")),
        entry,
        &component_builder.tools.join("typescript-cache"),
    )
}

/// Runs `npm install`, but only if a dependency is missing, so that a working project is left as it is.
fn install_packages(job: &BuildJob, package: &Path) -> Result<(), InputError> {
    let project = package.parent().unwrap_or(package);
    let unreadable = |error: &dyn std::fmt::Display| {
        InputError::new(format!("cannot read {}: {error}", package.display()))
    };
    let text = std::fs::read_to_string(package).map_err(|error| unreadable(&error))?;
    let manifest: Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| unreadable(&error))?;
    let mut wanted = manifest["dependencies"].as_object().into_iter().flat_map(|packages| packages.keys());
    let Some(missing) = wanted.find(|name| find_upwards(project, &format!("node_modules/{name}")).is_none())
    else {
        return Ok(());
    };
    if let Some((_, manager)) = OTHER_MANAGERS.iter().find(|(lock, _)| find_upwards(project, lock).is_some())
    {
        let error = InputError::new(format!("the package `{missing}` is not installed"));
        return Err(error.hint(format!("run `{manager} install` in {}", project.display())));
    }
    (job.component_builder.log)(&format!("running `npm install` in {}", project.display()));
    run_checked(command("npm").arg("install").args(QUIET).current_dir(project), "`npm install`")
}
