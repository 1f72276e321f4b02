//! Shows and keeps results: the terminal, Markdown, JUnit, chat, traces, patches, and the run store.

mod badge;
pub mod chat;
pub mod command;
pub mod costs;
pub mod explore_files;
mod format;
pub mod imported;
pub mod journal;
pub mod junit;
pub mod limits;
pub mod listing;
mod markdown;
pub mod otel;
pub mod page;
pub mod patch;
pub mod run_folder;
pub mod sarif;
pub mod self_chaos;
pub mod setup;
pub mod terminal;
pub mod timeline;
pub mod view;
pub mod web;
