//! The types that all of Bulwark shares: targets, rules, traces and statistics. It has no Wasm or network.

pub mod aim;
pub mod blueprint;
pub mod cassette;
pub mod choice;
pub mod coding;
pub mod conclusion;
pub mod coverage;
pub mod criteria;
pub mod dotenv;
pub mod english;
pub mod error;
pub mod expr;
pub mod fault;
pub mod fields;
pub mod files;
pub mod http;
pub mod limits;
pub mod live;
pub mod manifest;
pub mod matching;
pub mod otlp;
pub mod reply;
pub mod route;
pub mod scrub;
pub mod seed;
pub mod server;
pub mod source;
pub mod stats;
pub mod tape;
pub mod target;
pub mod temp;
pub mod text;
pub mod trace;
pub mod usage;
pub mod variation;
pub mod verdict;
pub mod view;

pub use error::InputError;
pub use target::Target;

/// The version of every file and JSON document that this build reads and writes.
pub const SCHEMA: u32 = 1;
