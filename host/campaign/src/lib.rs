//! Runs batches of trials: Red attacks, Blue proposes fixes, the Judge tests them, and Guard writes tests.

pub mod arena;
pub mod attack;
pub mod audit;
pub mod baseline;
pub mod blue;
pub mod compiler;
mod dossier;
pub mod event;
pub mod explore;
pub mod fingerprint;
pub mod fix;
pub mod gate;
pub mod generate;
pub mod guard;
pub mod installs;
pub mod judge;
pub mod leaderboard;
pub mod pack_text;
pub mod packs;
mod parallel;
pub mod proof;
pub mod red;
pub mod rerun;
pub mod scorecard;
pub mod shard;
mod spec;
pub mod stack;
pub mod summary;
pub mod tally;
mod usual;
mod workspace;

pub use arena::{Arena, Settings};
pub use bulwark_wire::{ModelCode, Mounts, Reach};
