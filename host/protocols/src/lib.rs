//! Wire formats, read alike by the host and the built-in guests. Nothing here does I/O or uses another Bulwark
//! crate, so that it builds for Wasm.

pub mod aws_events;
pub mod framing;
mod headers;
pub mod json;
pub mod jsonrpc;
pub mod model;
#[cfg(feature = "otlp")]
pub mod otlp;
pub mod outcome;
pub mod sse;

pub use headers::{NOT_CONNECTED, is_idempotency_header, is_stream};
