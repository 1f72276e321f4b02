//! Builds in the SDKs' sources and `init`'s templates, so that an installed Bulwark needs no checkout and no registry of ours.

use std::path::Path;
use std::{env, fs, io};

const EMBEDDED: [&str; 14] = [
    "Cargo.toml",
    "host/cli/templates",
    "sdk/python/bulwark",
    "sdk/python/pyproject.toml",
    "sdk/python/README.md",
    "sdk/python/toolchain.txt",
    "sdk/rust",
    "sdk/typescript/.npmrc",
    "sdk/typescript/package-lock.json",
    "sdk/typescript/package.json",
    "sdk/typescript/src",
    "sdk/typescript/tsconfig.json",
    "sdk/wasi",
    "wit",
];
const GENERATED: [&str; 3] = ["__pycache__", "node_modules", "target"];

fn list(path: &str, found: &mut Vec<String>) -> io::Result<()> {
    let on_disk = Path::new("../..").join(path);
    if !on_disk.is_dir() {
        found.push(path.into());
        return Ok(());
    }
    for entry in fs::read_dir(on_disk)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if !name.starts_with('.') && !GENERATED.contains(&name.as_str()) {
            list(&format!("{path}/{name}"), found)?;
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut files = Vec::new();
    for path in EMBEDDED {
        println!("cargo::rerun-if-changed=../../{path}");
        list(path, &mut files)?;
    }
    files.sort();
    let root = r#"env!("CARGO_MANIFEST_DIR"), "/../../""#;
    let entry = |file| format!("({file:?}, include_str!(concat!({root}, {file:?}))),\n");
    let code = format!("&[\n{}]\n", files.iter().map(entry).collect::<String>());
    fs::write(Path::new(&env::var_os("OUT_DIR").expect("set by cargo")).join("embedded.rs"), code)
}
