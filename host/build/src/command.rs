//! Builds a component in any language, by running the command that the manifest gives.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_manifest::wasm::imported_modules;
use wit_component::StringEncoding;
use wit_parser::Resolve;

use crate::embedded;
use crate::job::{BuildJob, BuildOutput, read_component, run_checked};
use crate::requirements::{BuildRequirement, find_program};

/// Stands in a command for the file to write.
const OUT: &str = "{out}";
const HTTP_CLIENT: &str =
    "package bulwark:program; world client { import wasi:http/outgoing-handler@0.2.0; }";

pub fn build(
    job: &BuildJob,
    command: &[String],
    env: &BTreeMap<String, String>,
    sources: &[String],
) -> Result<BuildOutput> {
    if !command.iter().any(|word| word.contains(OUT)) {
        let error = InputError::new("the command does not say where its output goes");
        return Err(error.hint(format!("write {OUT} for the file, as in \"-o\", \"{OUT}\"")).into());
    }
    BuildRequirement::program(&command[0], &job.folder).require()?;
    let mut compiler = Command::new(find_program(&command[0], &job.folder).unwrap_or_default());
    let arguments = command[1..].iter().map(|word| word.replace(OUT, &job.output_path().to_string_lossy()));
    run_checked(compiler.args(arguments).envs(env).current_dir(&job.folder), &format!("`{}`", command[0]))?;

    let mut bytes = read_component(&job.output_path())?;
    if imported_modules(&bytes).any(|name| name == "wasi:http/outgoing-handler@0.2.0") {
        embed_http_types(&mut bytes)?;
    }
    Ok(BuildOutput { bytes, inputs: source_files(&job.folder, sources), warnings: Vec::new() })
}

/// Lists the files in `sources`, including those inside folders, but no `.wasm` files.
pub fn source_files(folder: &Path, sources: &[String]) -> Vec<PathBuf> {
    let files = |source: PathBuf| match Files::open(&source) {
        Ok(files) => files.list("").iter().map(|file| source.join(file)).collect(),
        Err(_) => vec![source],
    };
    let all = sources.iter().flat_map(|source| files(folder.join(source)));
    all.filter(|file| file.extension().is_none_or(|extension| extension != "wasm")).collect()
}

/// Embeds the types of `wasi:http` in a core module, so that it needs no generated bindings.
fn embed_http_types(module: &mut Vec<u8>) -> Result<()> {
    let mut resolve = Resolve::new();
    for package in ["io", "clocks", "http"] {
        resolve.push_source(package, embedded::file(&format!("sdk/wasi/{package}.wit")))?;
    }
    let client = resolve.push_source("client", HTTP_CLIENT)?;
    let world = resolve.select_world(&[client], None)?;
    wit_component::embed_component_metadata(module, &resolve, world, StringEncoding::UTF8)
}
