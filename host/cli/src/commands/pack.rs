//! `bulwark pack`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_common::source::SourceFile;
use bulwark_common::text::count;
use bulwark_common::{InputError, SCHEMA};
use bulwark_runner::packs;
use bulwark_session::{disk, print, simulator};
use serde_json::json;

#[derive(clap::Args)]
pub struct Pack {
    /// TOML files with `[[faults]]` tables
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The file to write [default: the first file's name, with .wasm]
    ///
    /// By default, the file goes in the current folder.
    #[arg(long, short, visible_alias = "out", value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print one JSON document on stdout
    #[arg(long)]
    json: bool,
}

pub fn run(args: Pack) -> Result<()> {
    let mut sources = Vec::new();
    for path in &args.files {
        let bytes = disk::read(path, MAX_TEXT_FILE_BYTES)?;
        sources.push(SourceFile::from_bytes(path.display().to_string(), bytes)?);
    }
    let default = || PathBuf::from(args.files[0].file_name().unwrap_or_default()).with_extension("wasm");
    let output = args.output.unwrap_or_else(default);
    let file = output.to_string_lossy();
    if output.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("wasm")) {
        bail!(InputError::new(format!("{file} does not end in .wasm, so no target would pick it up")));
    }
    let (faults, component) = packs::compile(simulator()?, &sources)?;
    disk::write(&output, component)?;
    let names: Vec<_> = faults.iter().map(|fault| fault.name.as_str()).collect();
    let text = format!("Packed {} into {file}: {}\n", count(names.len() as u64, "fault"), names.join(", "));
    print(args.json, &json!({"schema": SCHEMA, "file": file, "faults": names}), |_| text)
}
