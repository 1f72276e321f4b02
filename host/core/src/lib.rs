//! A loaded target and the trace of a trial, as plain data, and the statistics. No Wasm, and no network.

pub mod aim;
pub mod blueprint;
pub mod cassette;
pub mod choice;
pub mod conclusion;
pub mod fault;
pub mod live;
pub mod matching;
pub mod otlp;
pub mod reply;
pub mod route;
pub mod server;
pub mod stats;
pub mod tape;
pub mod target;
pub mod trace;
pub mod usage;
pub mod variables;
pub mod variation;

pub use target::Target;
