//! Shows and keeps results: the terminal, Markdown, patches, and the run store.

mod badge;
pub mod command;
pub mod drafted;
pub mod finding;
pub mod folder;
mod format;
pub mod listing;
mod markdown;
pub mod patch;
pub mod setup;
pub mod store;
pub mod terminal;
pub mod timeline;
