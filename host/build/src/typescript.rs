//! Builds TypeScript and JavaScript components with the builder in `sdk/typescript`.

use std::path::Path;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::encoding::decode_text;
use bulwark_common::json::entries;
use serde_json::Value;

use crate::embedded;
use crate::job::{BuildJob, BuildOutput, find_upwards, run_checked};
use crate::requirements::{BuildRequirement, command};

const SDK: &str = "sdk/typescript";
const OTHER_MANAGERS: [(&str, &str); 4] =
    [("pnpm-lock.yaml", "pnpm"), ("yarn.lock", "yarn"), ("bun.lock", "bun"), ("bun.lockb", "bun")];

pub fn requirements() -> [BuildRequirement; 2] {
    [("node", 20), ("npm", 9)].map(|(name, least)| BuildRequirement::program_with_version(name, &[least]))
}

pub fn build(job: &BuildJob, entry: &Path) -> Result<BuildOutput> {
    requirements().into_iter().try_for_each(BuildRequirement::require)?;
    let hash = embedded::short_hash(embedded::files_under(SDK).map(|(_, text)| text));
    let install = |folder: &Path| {
        embedded::unpack(SDK, folder)?;
        npm(folder, "ci --include=dev --no-audit --no-fund", "installing the TypeScript toolchain")?;
        Ok(npm(folder, "run build", "compiling the TypeScript SDK")?)
    };
    let sdk =
        job.builder.ensure_installed(&format!("typescript-{hash}"), "the TypeScript toolchain", install)?;
    if let Some(package) = find_upwards(entry.parent().unwrap_or(entry), "package.json") {
        install_packages(job, &package)?;
    }
    let cache = job.builder.tools.join("typescript-cache");
    job.run_builder(command("node").arg(sdk.join("dist/builder/main.js")), entry, &cache)
}

/// Runs `npm install`, but only if a dependency is missing, so that a working project is left as it is.
fn install_packages(job: &BuildJob, package: &Path) -> Result<(), InputError> {
    let project = package.parent().unwrap_or(package);
    let read = || anyhow::Ok(serde_json::from_str::<Value>(&decode_text(&std::fs::read(package)?)?)?);
    let manifest =
        read().map_err(|error| InputError::new(format!("cannot read {}: {error}", package.display())))?;
    let mut wanted = entries(&manifest["dependencies"]).map(|(name, _)| name);
    let missing = wanted.find(|name| find_upwards(project, &format!("node_modules/{name}")).is_none());
    let Some(missing) = missing else { return Ok(()) };
    if let Some((_, manager)) = OTHER_MANAGERS.iter().find(|(lock, _)| find_upwards(project, lock).is_some())
    {
        let error = InputError::new(format!("the package `{missing}` is not installed"));
        return Err(error.hint(format!("run `{manager} install` in {}", project.display())));
    }
    (job.builder.log)(&format!("running `npm install` in {}", project.display()));
    npm(project, "install --no-audit --no-fund", "`npm install`")
}

fn npm(folder: &Path, arguments: &str, what: &str) -> Result<(), InputError> {
    run_checked(command("npm").args(arguments.split(' ')).current_dir(folder), what)
}
