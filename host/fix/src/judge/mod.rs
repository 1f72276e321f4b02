//! The Judge: accepts or rejects proposals, using trials on seeds that Blue cannot tune to.

mod compare_proposals;
mod comparison;
mod criteria;
mod evaluation;
mod healthy;
mod judgement;
mod last_run;
mod late_harm;
mod overhead;
mod traffic;

pub use self::criteria::AcceptanceCriteria;
pub use self::judgement::{Judge, Judgement, KnownHarm};
pub use self::last_run::LastRun;
pub use self::late_harm::{LateHarm, StackChange};
pub use self::overhead::{Overhead, OverheadLimits};
