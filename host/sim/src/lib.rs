//! Runs one trial: an agent, its layers and its backend, each a fresh instance in a store of its own.
//!
//! With a component for an agent, a trial is a pure function of its components and its seed.

mod agent;
mod backend;
mod bindings;
mod clock;
mod engine;
mod layer;
mod message;
mod models;
mod plugin;
mod real;
mod sandbox;
mod scripted;
mod simulator;
mod trial;
mod world;

pub use agent::{Agent, Port};
pub use layer::{Description, LoadedLayer, pack};
pub use message::Response;
pub use models::Models;
pub use plugin::{custom_section, imported_modules};
pub use real::{Act, Halt, Outside, RealRun};
pub use simulator::{Compiler, Options, Simulator};
pub use world::{Cast, World};

/// The versions of the plugin contract and of Wasmtime, to which traces are pinned.
pub const ENGINE: &str = "bulwark:plugin@0.1.0 on wasmtime 48";
