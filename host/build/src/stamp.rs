//! Records in a component what it was built from. Unlike file dates, that survives a copy or a clone.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_common::files::{Files, is_code};
use bulwark_common::limits::MAX_COMPONENT_BYTES;
use bulwark_common::seed::Digest;
use bulwark_core::build_spec::{BuildMethod, BuildSpec};
use bulwark_manifest::wasm::custom_section;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use wasm_encoder::{CustomSection, Section};

use crate::job::{BuildJob, BuildOutput, real_path};
use crate::{command, vendor};

const SECTION: &str = "bulwark-build";

#[derive(Serialize, Deserialize)]
struct BuildStamp {
    schema: u32,
    /// The digest of the `[[builds]]` table.
    method: Digest,
    /// Each source's digest, by its path from the target's folder. `None` if it changed during the build.
    sources: BTreeMap<String, Option<Digest>>,
}

fn method_digest(spec: &BuildSpec) -> Digest {
    Digest::of(serde_json::json!([spec.kind, spec.method]).to_string())
}

/// Hashes a file without its carriage returns, since git may change line endings.
fn file_digest(path: &Path) -> Option<Digest> {
    // Read only regular files, since reading a pipe might never end.
    path.metadata().ok().filter(|metadata| metadata.is_file() && metadata.len() <= MAX_COMPONENT_BYTES)?;
    let mut bytes = std::fs::read(path).ok()?;
    bytes.retain(|byte| *byte != b'\r');
    Some(Digest::of(bytes))
}

/// Returns the path of `file` relative to `folder`, which must have no symbolic links in it.
pub fn relative_path(folder: &Path, file: &Path) -> String {
    let file = real_path(file).unwrap_or_else(|_| file.into());
    pathdiff::diff_paths(&file, folder).unwrap_or(file).iter().map(|part| part.display()).join("/")
}

/// Appends to the built component a custom section that holds its stamp.
pub fn append_stamp(job: &BuildJob, spec: &BuildSpec, built: &mut BuildOutput) -> Result<()> {
    let modified = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    let ended = job.scratch.path().join("ended");
    std::fs::write(&ended, "")?;
    let during = modified(&job.start_marker())..modified(&ended);
    // Only an edit to code during an SDK build counts: builds write lock files, and commands generate code.
    let was_edited = |name: &str, file: &Path| {
        matches!(spec.method, BuildMethod::Sdk { .. })
            && is_code(name)
            && modified(file) > during.start
            && modified(file) < during.end
    };
    let source = |file: &PathBuf| {
        let (name, digest) = (relative_path(&job.folder, file), file_digest(file)?);
        Some((name.clone(), (!was_edited(&name, file)).then_some(digest)))
    };
    let sources = built.inputs.iter().filter_map(source).collect();
    let stamp = BuildStamp { schema: SCHEMA, method: method_digest(spec), sources };
    let data = serde_json::to_vec(&stamp)?.into();
    CustomSection { name: SECTION.into(), data }.append_to(&mut built.bytes);
    Ok(())
}

/// Returns why the component must be built again, if it must. The text completes "build/agent.wasm …".
pub fn stale_reason(files: &Files, spec: &BuildSpec) -> Option<String> {
    let folder = real_path(files.folder()?).ok()?;
    let Ok(bytes) = files.read(&spec.component, MAX_COMPONENT_BYTES) else {
        return Some("has not been built".into());
    };
    let mut sources = match &spec.method {
        BuildMethod::Sdk { from, .. } => vec![folder.join(from)],
        BuildMethod::Command { sources, .. } => command::source_files(&folder, sources),
    };
    sources.retain(|file| file_digest(file).is_some());
    let stamp = custom_section(&bytes, SECTION).and_then(|json| serde_json::from_slice(json).ok());
    let Some(BuildStamp { schema: SCHEMA, method, sources: then }) = stamp else {
        return (!sources.is_empty())
            .then(|| "was not made by `bulwark build`, so its sources are unknown".into());
    };
    if method != method_digest(spec) {
        return Some("was built before its [[builds]] table changed".into());
    }
    // A target that was shared without any of its sources is not stale.
    let is_left = |name: &String| !name.starts_with(vendor::FOLDER) && folder.join(name).exists();
    if sources.is_empty() && !then.keys().any(is_left) {
        return None;
    }
    let change = |(name, digest): (&String, &Option<Digest>)| match file_digest(&folder.join(name)) {
        None => Some(format!("is stale: {name} is gone")),
        now => (now != *digest).then(|| format!("is stale: {name} has changed")),
    };
    let added =
        || sources.iter().map(|file| relative_path(&folder, file)).find(|name| !then.contains_key(name));
    then.iter().find_map(change).or_else(|| Some(format!("is stale: {} is new", added()?)))
}
