//! Builds the preloaded library, which is built into the program. Cargo cannot yet depend on a `cdylib`, so this
//! runs cargo again. For a system that the library does not support, it leaves an empty file.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const LIBRARY: &str = "libbulwark_preload.so";
/// Small, with link-time optimisation, and with no unwinding into the agent's code.
const PROFILE: &str = "guest";

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=../preload\ncargo::rerun-if-changed=../clock");
    let variable = |name| env::var(name).expect("cargo sets it");
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    if !["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"].contains(&target.as_str()) {
        return fs::write(out.join(LIBRARY), "");
    }
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "--package", "bulwark-preload", "--profile", PROFILE, "--target", &target]);
    // Clippy's wrapper and the outer build's flags, such as for coverage, are not for this library.
    cargo
        .arg("--target-dir")
        .arg(&out)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_ENCODED_RUSTFLAGS");
    assert!(cargo.status()?.success(), "the preloaded library does not build");
    fs::copy(out.join(target).join(PROFILE).join(LIBRARY), out.join(LIBRARY)).map(drop)
}
