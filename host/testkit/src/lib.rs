//! Scratch targets for tests, with the test plugins in them.
//!
//! `puppet.wasm` is an agent that performs the acts listed in its task. `rogue-layers.wasm` and
//! `rogue-backend.wasm` misbehave as their configuration says. `program.wasm` is a plain WASI command.
//! Their sources are in `plugins/`. `released/` holds two of them as Bulwark 0.1.0 built them. Those are
//! never built again: they stand for every plugin that uses `wasi:http`, or exports async functions.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bulwark_common::files::Files;
use bulwark_runner::{Runner, RunnerOptions, packs};
use bulwark_sim::{Simulator, SimulatorOptions, WasmCompiler};
use serde_json::{Value, json};
use tempfile::TempDir;

/// How many trials a test's runner runs at once.
const JOBS: usize = 2;
const PLUGINS: [&str; 4] = ["puppet.wasm", "program.wasm", "rogue-layers.wasm", "rogue-backend.wasm"];

/// A read, a write that honours a key, a write that does not, a model and a stream, all on `api.test`.
pub const API: &str = r#"
[services.api]
url = "https://api.test"
env = "API_URL"

[endpoints]
items = { service = "api", route = "GET /items", effect = "read", reply = { json = { id = 7, name = "tea" } } }
pay = { service = "api", route = "POST /pay", effect = "write", idempotency_header = "Idempotency-Key", reply = { json = { paid = true } } }
mail = { service = "api", route = "POST /mail", effect = "write", reply = { status = 201, json = { sent = true } } }
think = { service = "api", route = "POST /think", effect = "model", reply = { json = { text = "hm" } } }
events = { service = "api", route = "GET /events", effect = "read", reply = { sse = ["a", "b", "c"], event_gap_ms = 100 } }

[[rules]]
says = "The agent does not crash."
check = "!crashed"
"#;

/// Cargo names the tested crate's folder at run time. A path that is compiled in may be that of another checkout,
/// which shares the build cache.
pub fn repository() -> PathBuf {
    Path::new(&std::env::var_os("CARGO_MANIFEST_DIR").expect("cargo runs the tests")).join("../..")
}

/// Shared by all tests, so that each component is compiled once. `scratch` is `CARGO_TARGET_TMPDIR`.
pub fn cache_dir(scratch: &str) -> PathBuf {
    Path::new(scratch).join("compiled")
}

/// Returns the simulator that all the tests of one binary share.
fn simulator(build_folder: &str) -> Arc<Simulator> {
    static SIMULATOR: OnceLock<Arc<Simulator>> = OnceLock::new();
    let create = || {
        let tests = std::thread::available_parallelism().expect("a number of cores").get();
        let options = SimulatorOptions {
            compiler: WasmCompiler::Cranelift,
            jobs: Some((JOBS * tests).min(128) as u32),
            cache_dir: Some(cache_dir(build_folder)),
            on_slow_compile: |_, _| {},
        };
        Simulator::new(options).expect("a simulator")
    };
    SIMULATOR.get_or_init(create).clone()
}

/// The puppet's act of making a request, such as `GET /items`, and crashing unless it gets JSON with a 2xx.
pub fn must(route: &str) -> Value {
    json!({"call": {"route": route, "strict": true}})
}

/// The puppet's act of making a request and reporting whatever comes of it.
pub fn call(route: &str) -> Value {
    json!({"call": {"route": route}})
}

/// A `[[faults]]` table. `rest` holds any trigger.
pub fn fault(name: &str, on: &str, rest: &str, steps: &str) -> String {
    format!("[[faults]]\nname = '{name}'\non = '{on}'\n{rest}\nsteps = [{steps}]\n")
}

/// A `[[rules]]` table whose sentence is its check.
pub fn rule(check: &str) -> String {
    format!("[[rules]]\nsays = {0}\ncheck = {0}\n", Value::from(check))
}

/// A table of `[[fixes]]` or `[[faults]]` for a rogue layer. `deed` is TOML.
pub fn rogue(list: &str, on: &str, deed: &str) -> String {
    let layer = if list == "faults" { "rogue-fault" } else { "rogue-fix" };
    format!("[[{list}]]\nuse = '{layer}'\ncomponent = 'rogue-layers.wasm'\non = '{on}'\nwith.does = {deed}\n")
}

/// A target's folder, removed when dropped.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn empty() -> Self {
        Self(tempfile::Builder::new().prefix("bulwark test ").tempdir().expect("a temporary folder"))
    }

    /// A folder with this manifest and the test plugins.
    pub fn new(manifest: &str) -> Self {
        let scratch = Self::empty();
        scratch.write("bulwark.toml", manifest);
        for plugin in PLUGINS {
            fs::copy(repository().join("host/testkit").join(plugin), scratch.path().join(plugin))
                .expect("a test plugin");
        }
        scratch
    }

    /// The puppet, performing `acts` against [`API`]. `rest` may begin with top-level keys.
    pub fn puppet(acts: Value, rest: &str) -> Self {
        let task = Value::from(acts.to_string());
        Self::new(&format!(
            "name = 'puppet'\ntasks = [{task}]\nagent.component = 'puppet.wasm'\n{rest}\n{API}"
        ))
    }

    /// A copy of one of the repository's targets, without its sources.
    pub fn copy_of(target: &str) -> Self {
        let scratch = Self::empty();
        for entry in fs::read_dir(repository().join("targets").join(target)).expect("a target").flatten() {
            if entry.path().is_file() {
                fs::copy(entry.path(), scratch.path().join(entry.file_name())).expect("a copy");
            } else if entry.file_name() == "cassettes" {
                for cassette in fs::read_dir(entry.path()).expect("a folder").flatten() {
                    scratch.write(
                        &format!("cassettes/{}", cassette.file_name().display()),
                        fs::read(cassette.path()).expect("a cassette"),
                    );
                }
            }
        }
        scratch
    }

    /// Loads the target with these faults, or else its default ones. `build_folder` is `CARGO_TARGET_TMPDIR`.
    pub fn runner(&self, faults: &[&str], build_folder: &str) -> Runner {
        let simulator = simulator(build_folder);
        let target = packs::load_target(&simulator, Files::open(self.path()).ok(), &[]).expect("a target");
        let faults = faults.iter().map(ToString::to_string).collect();
        Runner::new(simulator, target, RunnerOptions { jobs: JOBS, faults, ..RunnerOptions::default() })
            .expect("a runner")
    }

    /// Replaces a test plugin with the one that Bulwark 0.1.0 built.
    pub fn use_released(&self, plugin: &str) {
        self.write(
            plugin,
            fs::read(repository().join("host/testkit/released").join(plugin)).expect("a released plugin"),
        );
    }

    /// Adds lines to the `[endpoints]` of [`API`].
    pub fn add_endpoints(&self, lines: &str) {
        self.edit("[endpoints]\n", &format!("[endpoints]\n{lines}\n"));
    }

    /// Replaces some text of the manifest.
    #[track_caller]
    pub fn edit(&self, old: &str, new: &str) {
        let manifest = self.read("bulwark.toml");
        assert!(manifest.contains(old), "{old}");
        self.write("bulwark.toml", manifest.replacen(old, new, 1));
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        let path = self.path().join(file);
        fs::create_dir_all(path.parent().expect("a file in a folder")).expect("a folder");
        fs::write(path, contents).expect("a scratch file");
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path().join(file)).expect("a scratch file")
    }
}
