//! The committed components must be the ones that their sources build.

use std::fs;
use std::path::Path;

use bulwark_testkit::repository;
use sha2::{Digest, Sha256};

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn find_sources(path: &str, found: &mut Vec<String>) {
    if path.ends_with("/target") {
        return;
    }
    if repository().join(path).is_dir() {
        for entry in fs::read_dir(repository().join(path)).unwrap() {
            find_sources(&format!("{path}/{}", entry.unwrap().file_name().to_str().unwrap()), found);
        }
    } else if path.ends_with("/Cargo.toml")
        || Path::new(path).extension().is_some_and(|found| found == "rs" || found == "wit")
    {
        found.push(path.into());
    }
}

/// Hashes all that a component is built from, as `scripts/build-components` does.
fn sources_hash(folder: &str) -> String {
    let mut sources = Vec::new();
    ["wit", "sdk/rust", folder].iter().for_each(|path| find_sources(path, &mut sources));
    let manifest = fs::read_to_string(repository().join(folder).join("Cargo.toml")).unwrap();
    if manifest.lines().any(|line| line.starts_with("bulwark-protocols")) {
        find_sources("host/protocols", &mut sources);
    }
    sources.sort();
    sha256(
        sources
            .iter()
            .map(|path| format!("{}  {path}\n", sha256(fs::read(repository().join(path)).unwrap())))
            .collect::<String>(),
    )
}

#[test]
fn no_committed_component_is_stale() {
    let lock = fs::read_to_string(repository().join("components.lock")).unwrap();
    let mut lines = lock.lines().filter(|line| !line.starts_with('#'));
    assert_eq!(lines.next(), Some("version 1"));
    let entries: Vec<Vec<_>> = lines.map(|line| line.split(' ').collect()).collect();
    assert!(entries.iter().any(|entry| entry[0] == "playbooks/standard.wasm"));
    for entry in entries {
        let [component, folder, sources, bytes] = entry[..] else { panic!("{entry:?}") };
        let now = (sources_hash(folder), sha256(fs::read(repository().join(component)).unwrap()));
        assert_eq!(now, (sources.into(), bytes.into()), "{component} is stale; run scripts/build-components");
    }
}
