//! The watchdog's input: the sources of spans, and a reader for each format.

mod conventions;
mod export;
pub mod feeds;
pub mod files;
mod jaeger;
mod messages;
pub mod receiver;
mod tools;
mod unflatten;
