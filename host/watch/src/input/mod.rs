//! Where spans come from.

mod conventions;
pub mod feeds;
pub mod files;
mod jaeger;
pub mod messages;
mod otlp;
pub(crate) mod python;
pub mod receiver;
mod tools;
