//! Searches for failures that no single fault shows: by swarm, and by trying every placement.

mod exhaustive;
mod finding;
mod pool;
mod report;
mod run;
mod search;
mod shrink;
mod shrunk_failure;
mod swarm;
mod timeouts;

pub use finding::{ExploreFinding, NamedInjection};
pub use report::{ExhaustiveReport, ExploreReport, ExploreVerdict, SwarmReport};
pub use run::run;
pub use search::{ExploreOptions, TimeUsed};
pub use shrunk_failure::shrunk_failure;
