//! Running sums of trials, in bounded memory. The tallies of consecutive slices add up to that of the whole.

mod attack;
mod distinct;
mod trials;

pub use self::attack::{AttackTally, FaultTally};
pub use self::distinct::EXACT_DISTINCT;
pub use self::trials::Tally;
