//! Red: attacks a target with each fault and scores it, whole, in shards, or once for each of several models.

mod blast;
pub mod leaderboard;
mod red;
pub mod shard;

pub use blast::BlastRadius;
pub use red::{Red, top_up};
