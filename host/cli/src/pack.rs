//! `pack`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bulwark_campaign::packs;
use bulwark_core::files::Files;
use bulwark_core::limits::MAX_TEXT_FILE_BYTES;
use bulwark_core::source::Source;
use bulwark_core::text::count;
use bulwark_core::{InputError, SCHEMA};
use serde_json::json;

use crate::{args, session};

fn read(path: &Path) -> Result<Arc<Source>, InputError> {
    let refuse = |error| InputError::new(format!("cannot read {}: {error}", path.display()));
    let real = path.canonicalize().map_err(refuse)?;
    let folder = Files::open(real.parent().unwrap_or(&real))?;
    let bytes = folder
        .read(&real.file_name().unwrap_or_default().to_string_lossy(), MAX_TEXT_FILE_BYTES)
        .map_err(refuse)?;
    Source::from_bytes(path.display().to_string(), bytes)
}

/// The file appears whole or not at all, since a target may be reading its folder.
fn write(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    let mut staged = tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
    staged.write_all(bytes)?;
    staged.persist(path).map(drop).map_err(|failure| failure.error)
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
    let (faults, component) = packs::compile(session::simulator(1)?, &sources)?;
    write(&output, &component)
        .map_err(|error| InputError::new(format!("cannot write {}: {error}", output.display())))?;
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
