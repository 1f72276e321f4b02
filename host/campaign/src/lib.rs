//! Many trials with a purpose. Red attacks, Blue proposes, the Judge decides, and Guard keeps what was proven.

pub mod arena;
pub mod attack;
pub mod baseline;
pub mod blue;
pub mod event;
pub mod explore;
pub mod fix;
pub mod gate;
pub mod guard;
pub mod judge;
pub mod packs;
mod parallel;
pub mod proof;
pub mod red;
pub mod rerun;
pub mod scorecard;
pub mod shard;
pub mod stack;
pub mod summary;
pub mod tally;
mod workspace;

pub use arena::{Arena, Settings};
pub use bulwark_wire::Reach;
