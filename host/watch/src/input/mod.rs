//! Where spans come from.

mod conventions;
pub mod feeds;
pub mod files;
pub mod messages;
mod otlp;
pub mod receiver;
