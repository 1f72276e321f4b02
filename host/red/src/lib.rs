//! Red: attacks a target with each fault and scores it, whole, in shards, or once for each of several models.

mod attack;
mod blast_radius;
pub mod leaderboard;
pub mod shard;
mod slice;

pub use attack::{Red, more_trials_needed};
pub use blast_radius::BlastRadius;
