//! Runs one trial: an agent, its layers and its backend, all in fresh instances.
//!
//! With a component for an agent, a trial is a pure function of its components and its seed.
//!
//! # A trial
//!
//! Each trial has its own single-threaded tokio runtime. For a component agent the runtime is paused, so its
//! clock jumps whenever every task is waiting, and both WASI clocks derive from it. For a native agent in
//! virtual time it is paused too, but `native`'s driver moves it. For a native agent in real time it runs on
//! the real clock until the process ends, and is then paused.
//!
//! The agent, each instance of a layer and each backend are tasks, joined by channels. A request is handed on
//! when it is sent, not when it is awaited, so it takes effect even if its sender gives up. A layer is
//! instantiated when it is first needed. The ledger is read once no request is in flight.
//!
//! A run's built-in fixes share one instance, with its memory and fuel, since a trap in any of them ends the
//! trial. The host keeps each fix's name, draws and traffic counts apart. In production each fix has its own
//! instance, so that one can restart while the others keep their state.
//!
//! # Where things are
//!
//! `world.rs` connects the parties, and `run.rs` takes a trial from start to finish. A request goes from
//! `agent/requests.rs` through `delivery.rs` to `layer/run.rs` or `backend.rs`. `layer/direct.rs` runs a
//! layer that has its own event loop, and `layer/concurrent.rs` runs a layer that exports async functions.
//! Both start and end a job in `layer/job.rs`, so their traces are the same.
//!
//! `agent/schedule.rs` decides when each run begins. To it, every kind of agent is a `Worker` that takes a
//! task. `process_faults.rs` asks it for a kill or a further run, and `agent_run.rs` gives each run its
//! fixes. Faults, backends and `store.rs` belong to the whole trial.
//!
//! # What keeps a trial deterministic
//!
//! - Fuel stops a loop, and wall-clock time never does. Calls to the host are counted too, since they cost
//!   almost no fuel.
//! - NaNs are canonical, relaxed SIMD is deterministic, and all three of WASI's random sources are seeded.
//! - Each choice is a ChaCha draw, keyed by seed, chooser, endpoint, label and occurrence.
//! - Every `select!` in a trial is `biased`, and `clippy.toml` bans real clocks and hash maps.
//!
//! # The two kinds of agent
//!
//! Code that treats components and native agents differently asks `Target` for the one fact that it needs.
//! All four facts hold for a component.
//!
//! - `has_virtual_time` holds for a native agent if calibration chose virtual time. It decides which deadline
//!   applies, and whether latencies compare exactly.
//! - `is_repeatable` holds for a native agent in virtual time until the repeat check fails, so it can turn
//!   false during a run. It decides whether trials have digests, and the `hermetic` field of results.
//! - `has_cheap_trials` never holds for a native agent. It decides the budgets of searches and proofs.
//! - `is_sandboxed` never holds for a native agent. It decides whether a trace must be scrubbed, and whether
//!   the agent must be isolated.

mod agent;
mod agent_run;
mod backend;
mod bindings;
mod clock;
mod conditional;
mod delivery;
mod engine;
mod error;
mod layer;
mod linker;
mod message;
mod models;
mod plugin;
mod process_faults;
mod process_state;
mod production;
mod reply_source;
mod run;
mod sandbox;
pub mod shared_time;
mod simulator;
mod store;
mod trial;
mod turns;
mod world;

pub use agent::{Agent, TrialHandle, Worker};
pub use clock::{AgentTime, VIRTUAL_EPOCH, agents_date, sleep_ms};
pub use layer::{LoadedLayer, pack};
pub use message::Response;
pub use models::{ModelSampler, Sample};
pub use production::{FixAction, HaltReason, ProductionIo, ProductionRun};
pub use run::Parties;
pub use simulator::{Simulator, SimulatorOptions, WasmCompiler};
pub use store::{FixStore, MemoryStore};
pub use world::World;

/// The versions of the plugin contract and of Wasmtime, to which traces are pinned.
pub const ENGINE: &str = "bulwark:plugin@0.1.0 on wasmtime 48";

/// A trial makes thousands of small allocations. The allocator is set here because `cli` is not optimised.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
