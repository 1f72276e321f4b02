//! Drafts a new target, or adds to one, from real traffic or an API description.
//!
//! This crate writes no files, and all that it returns to be saved has been scrubbed.

mod attacks;
mod context;
mod effects;
mod environment;
mod goals;
mod har;
mod idempotency;
mod left_out;
mod manifest;
mod names;
mod openapi;
mod routes;
mod rules;
mod services;
pub mod tasks;
#[cfg(test)]
mod tests;
mod traffic;

pub use self::attacks::ChosenAttack;
pub use self::context::{DraftTarget, ImportContext, ReadRelativeFile};
pub use self::environment::AgentVariable;
pub use self::har::from_har;
pub use self::manifest::DraftManifest;
pub use self::openapi::from_openapi;
pub use self::traffic::from_recordings;
