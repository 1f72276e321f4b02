//! What Bulwark uses of the machine: its cache folder, its own program, and a Wasm engine.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bulwark_common::env;
use bulwark_common::limits::MAX_JOBS;
use bulwark_manifest::{SchemaKind, json_schema};
use bulwark_report::terminal;
use bulwark_sim::{Simulator, SimulatorOptions, WasmCompiler};
use bulwark_store::run_files;

/// Returns the folder for compiled code and toolchains.
pub fn cache_dir() -> Option<PathBuf> {
    let windows = || env::path("LOCALAPPDATA").filter(|_| cfg!(windows));
    let home = || Some(std::env::home_dir()?.join(".cache"));
    let default = || Some(env::path("XDG_CACHE_HOME").or_else(windows).or_else(home)?.join("bulwark"));
    std::path::absolute(env::path("BULWARK_CACHE_DIR").or_else(default)?).ok()
}

pub fn own_program() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find Bulwark's own program")
}

/// Creates a simulator for a command that runs one trial at most.
pub fn simulator() -> Result<Arc<Simulator>> {
    simulator_for(Some(1), WasmCompiler::ForFewTrials)
}

pub fn simulator_for(jobs: Option<u32>, compiler: WasmCompiler) -> Result<Arc<Simulator>> {
    let on_slow_compile = |file: &str, waited: Duration| {
        terminal::status(&format!(
            "compiling {file}, once for each build of it: {} s so far",
            waited.as_secs()
        ))
    };
    let cache_dir = cache_dir().map(|cache| cache.join("compiled"));
    Simulator::new(SimulatorOptions { jobs, compiler, cache_dir, on_slow_compile })
}

/// Returns a JSON Schema, with the part that the fault interpreter supplies.
pub fn schema_text(kind: SchemaKind) -> Result<String> {
    run_files::json(&json_schema(kind, &simulator()?.spec_schema()?))
}

/// Returns how many trials run at once by default.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MAX_JOBS)
}
