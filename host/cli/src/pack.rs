//! `pack`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_common::source::SourceFile;
use bulwark_common::text::count;
use bulwark_common::{InputError, SCHEMA};
use bulwark_runner::packs;
use serde_json::json;

use crate::{args, disk, session};

fn read(path: &Path) -> Result<Arc<SourceFile>, InputError> {
    SourceFile::from_bytes(path.display().to_string(), disk::read(path, MAX_TEXT_FILE_BYTES)?)
}

pub fn pack(args: &args::Pack) -> Result<bool> {
    let sources = args.files.iter().map(|path| read(path)).collect::<Result<Vec<_>, _>>()?;
    let default = || PathBuf::from(args.files[0].file_name().unwrap_or_default()).with_extension("wasm");
    let output = args.output.clone().unwrap_or_else(default);
    if output.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("wasm")) {
        return Err(InputError::new(format!(
            "{} does not end in .wasm, so no target would pick it up",
            output.display()
        ))
        .into());
    }
    let (faults, component) = packs::compile(session::simulator()?, &sources)?;
    disk::write(&output, &component)?;
    let names: Vec<_> = faults.iter().map(|fault| fault.name.as_str()).collect();
    let said = format!(
        "Packed {} into {}: {}\n",
        count(names.len() as u64, "fault"),
        output.display(),
        names.join(", ")
    );
    session::print(
        args.json,
        &json!({"schema": SCHEMA, "file": output.to_string_lossy(), "faults": names}),
        |_| said,
    )?;
    Ok(true)
}
