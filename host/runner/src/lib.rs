//! Runs batches of trials of one target, and tallies them. It knows none of the features that use it.

pub mod aims;
pub mod clean_trial;
pub mod diagnosis;
pub mod event;
pub mod fingerprint;
pub mod installs;
pub mod loaded_fault;
pub mod locate;
pub mod packs;
pub mod parallel;
mod redact;
pub mod runner;
pub mod schedule;
pub mod scorecard;
pub mod stack;
pub mod summary;
pub mod tally;
pub mod usual_answers;
pub mod workspace;

pub use runner::{Runner, RunnerOptions};
