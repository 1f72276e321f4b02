//! What every part needs, and what knows no target: errors, limits, files, text, seeds and HTTP values.

pub mod atomic;
pub mod dotenv;
pub mod encoding;
pub mod env;
pub mod error;
pub mod fields;
pub mod files;
pub mod http;
pub mod json;
pub mod limits;
pub mod seed;
pub mod source;
pub mod temp;
pub mod text;

pub use error::InputError;

/// The version of every file and JSON document that this build reads and writes.
pub const SCHEMA: u32 = 1;
