//! Splits one attack into shards that separate machines can run, and merges their results.

mod identity;
mod merge;
mod output;

pub use self::identity::RunIdentity;
pub use self::merge::{MergedShards, merge};
pub use self::output::{Invocation, Shard, ShardReport, run};
pub use crate::slice::Slice;
