//! Where spans come from.

mod conventions;
pub mod feeds;
pub mod files;
mod flat;
mod jaeger;
pub mod messages;
mod otlp;
pub mod receiver;
mod tools;
