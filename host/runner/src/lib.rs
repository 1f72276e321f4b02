//! Runs batches of trials of one target, and tallies them. It knows none of the features that use it.

pub mod aims;
pub mod clean_trial;
mod diagnosis;
pub mod event;
pub mod fingerprint;
pub mod installs;
pub mod loaded_fault;
mod loaded_stack;
pub mod locate;
mod options;
pub mod packs;
mod parallel;
mod redact;
pub mod runner;
pub mod schedule;
pub mod scorecard;
pub mod stack;
mod summary;
mod tally;
mod usual_answers;
pub mod workspace;

pub use clean_trial::{check_clean_trial, gap_error};
pub use diagnosis::{Profile, WeakLink, WeakLinkKind, diagnose, leaves};
pub use event::{Observer, RunEvent};
pub use fingerprint::Fingerprint;
pub use loaded_fault::{LoadedFault, LoadedPart, TrialFaults, found_fault, sample_indexes};
pub use loaded_stack::{LoadedStack, TrialSpec};
pub use locate::{CallLocator, source_folder};
pub use options::{Rebuild, RunnerOptions, is_selected};
pub use runner::Runner;
pub use schedule::{Aims, AttackStage, SeedSchedule, TrialSet};
pub use scorecard::*;
pub use stack::{Edits, Proposal, Stack};
pub use summary::{SERVES_THE_USER, TrialFailure, TrialSummary, first_strike};
pub use tally::{AttackTally, EXACT_DISTINCT, FaultTally, Tally};
pub use usual_answers::clean_seeds;
