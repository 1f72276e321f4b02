//! Shows and keeps results: the terminal, Markdown, patches, and the run store.

mod badge;
pub mod command;
pub mod folder;
mod format;
mod markdown;
mod patch;
pub mod store;
pub mod terminal;
pub mod timeline;
