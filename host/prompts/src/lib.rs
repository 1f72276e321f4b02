//! What models are shown of a target and its trials. Seeds and header values are always left out.
//!
//! Prompts teach the languages of faults, fixes and checks with the files in `manuals`. A test fails if one
//! of those lacks a step, a fix or a variable that the docs list.
//!
//! A model's answer is data, and each kind is checked in one place: an edit in
//! `runner::workspace::check_editable`, a claim that a fault breaks a rule in `generate::spec::confirm`, and
//! a rule's check in `generate::checks`. The runner builds a proposal's edits through the `Rebuild` in its
//! options, which `session` supplies.
//!
//! The client in `llm` sends through a `Transport`. Self-chaos gives it a transport that runs the fault packs
//! in place of the network.

mod asking;
mod describe;
mod manuals;

pub use asking::*;
pub use describe::*;
pub use manuals::*;
