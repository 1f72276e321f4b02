//! Sends results to other services: GitHub, GitLab, Slack, Discord, trace collectors and neatlogs.
//!
//! The environment configures each. No error holds a token or a webhook's URL, and no redirect is followed.

pub mod chat;
mod client;
pub mod collector;
pub mod control;
mod env;
pub mod git;
pub mod neatlogs;
pub mod project;
#[cfg(test)]
mod tests;
