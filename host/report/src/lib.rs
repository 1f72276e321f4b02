//! Renders results: for the terminal, as Markdown, JUnit, SARIF and HTML, for chat, as traces and as patches.

mod badge;
pub mod case_standing;
pub mod chat;
pub mod command;
pub mod explore_files;
mod format;
pub mod imported;
pub mod journal;
pub mod junit;
mod limits;
pub mod listing;
mod markdown;
pub mod notices;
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
