//! Keeps the host's crates in the order that `docs/architecture.md` gives, and each away from what it must not use.

use std::collections::BTreeSet;
use std::fs;

use bulwark_testkit::repository;

/// A crate, and a package that it must not depend on, even through another crate of the host.
const FORBIDDEN: [(&str, &str); 12] = [
    ("publish", "wasmtime"),
    ("watch", "wasmtime"),
    ("import", "wasmtime"),
    ("build", "wasmtime"),
    ("http", "wasmtime"),
    ("manifest", "wasmtime"),
    ("manifest", "http"),
    ("sim", "http"),
    ("watch", "http"),
    ("runner", "llm"),
    ("shield", "runner"),
    ("session", "clap"),
];

/// Returns the crates in the order of the map's rows.
fn crates_in_the_map() -> Vec<String> {
    let page = fs::read_to_string(repository().join("docs/architecture.md")).unwrap();
    page.lines().filter_map(|row| Some(row.strip_prefix("| `host/")?.split_once('`')?.0.into())).collect()
}

/// Returns what a crate's code, but not its tests, depends on. A crate of the host has the prefix `bulwark-`.
fn dependencies(name: &str) -> Vec<String> {
    let manifest = fs::read_to_string(repository().join(format!("host/{name}/Cargo.toml"))).unwrap();
    let manifest: toml::Table = manifest.parse().unwrap();
    let for_one_system = manifest.get("target").into_iter().flat_map(|all| all.as_table().unwrap().values());
    let tables = for_one_system.map(|system| &system["dependencies"]).chain([&manifest["dependencies"]]);
    tables.flat_map(|table| table.as_table().unwrap().keys().cloned()).collect()
}

fn all_dependencies(name: &str) -> BTreeSet<String> {
    let (mut all, mut unseen) = (BTreeSet::new(), dependencies(name));
    while let Some(package) = unseen.pop() {
        if all.insert(package.clone())
            && let Some(inner) = package.strip_prefix("bulwark-")
        {
            unseen.extend(dependencies(inner));
        }
    }
    all
}

#[test]
fn the_map_lists_every_crate() {
    let folders = fs::read_dir(repository().join("host")).unwrap();
    let crates: BTreeSet<_> =
        folders.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    assert_eq!(BTreeSet::from_iter(crates_in_the_map()), crates);
}

#[test]
fn each_crate_uses_only_those_above_it_in_the_map() {
    let crates = crates_in_the_map();
    for (row, name) in crates.iter().enumerate() {
        for used in dependencies(name).iter().filter_map(|package| package.strip_prefix("bulwark-")) {
            assert!(crates[..row].iter().any(|above| above == used), "{name} uses {used}, which is below it");
        }
    }
}

#[test]
fn no_crate_reaches_what_it_must_do_without() {
    let crates = crates_in_the_map();
    assert!(all_dependencies("runner").contains("wasmtime"), "the search must follow other crates");
    for (name, package) in FORBIDDEN {
        let is_ours = crates.iter().any(|ours| ours == package);
        let package = if is_ours { format!("bulwark-{package}") } else { package.into() };
        assert!(!all_dependencies(name).contains(&package), "{name} depends on {package}");
    }
}
