//! The watchdog's input: the sources of spans, and a reader for each format.

mod conventions;
pub mod feeds;
pub mod files;
mod jaeger;
pub mod messages;
mod otlp;
pub mod receiver;
mod tools;
mod unflatten;
