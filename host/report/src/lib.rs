//! Shows and keeps results: the terminal, Markdown, JUnit, chat, traces, patches, and the run store.

mod badge;
pub mod chat;
pub mod command;
pub mod costs;
pub mod drafted;
pub mod finding;
pub mod folder;
mod format;
pub mod journal;
pub mod junit;
pub mod listing;
mod markdown;
pub mod otel;
pub mod page;
pub mod patch;
pub mod sarif;
pub mod self_chaos;
pub mod setup;
pub mod terminal;
pub mod timeline;
pub mod view;
pub mod web;
