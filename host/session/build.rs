//! Builds in each folder of `targets/` that ships a compiled agent, so that `--target NAME` works anywhere.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn sorted_entries(folder: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let entries = fs::read_dir(folder)?
        .map(|entry| entry.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())));
    let mut entries: Vec<_> = entries.collect::<io::Result<_>>()?;
    entries.retain(|(name, _)| !name.starts_with('.') && name != "target");
    entries.sort();
    Ok(entries)
}

fn list_files(folder: &Path, prefix: &str, code: &mut String) -> io::Result<()> {
    for (name, path) in sorted_entries(folder)? {
        let name = format!("{prefix}{name}");
        if path.is_dir() {
            list_files(&path, &format!("{name}/"), code)?;
        } else {
            let path = path.to_string_lossy();
            let _ = writeln!(
                code,
                "({name:?}, include_bytes!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/\", {path:?}))),"
            );
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let targets = Path::new("../../targets");
    println!("cargo::rerun-if-changed={}", targets.display());
    let mut code = String::from("&[\n");
    for (name, folder) in
        sorted_entries(targets)?.iter().filter(|(_, folder)| folder.join("agent.wasm").is_file())
    {
        let _ = writeln!(code, "({name:?}, &[");
        list_files(folder, "", &mut code)?;
        code += "]),\n";
    }
    fs::write(Path::new(&env::var_os("OUT_DIR").expect("set by cargo")).join("built_in.rs"), code + "]\n")
}
