//! Simulated models and services, learned from a target's recordings.
//!
//! [`Mocks`] is learned once and shared. Each trial has a [`MockState`] of its own, and every answer is a
//! function of the trial's seed and of its requests so far.

mod answer;
mod ids;
mod mocks;
mod model;
mod service;
mod substitution;
#[cfg(test)]
mod tests;
mod words;

pub use answer::{Answer, TrialView};
pub use mocks::{MockState, Mocks};
pub use service::{is_later_page, outer_lists, request_fields, token_fields};
pub use substitution::{Leaf, leaves};
