//! Blue: proposes fixes, cheapest first. It learns why a proposal failed, but never the Judge's seeds.

mod combined;
mod command;
mod fixer;
mod ideas;
mod memory;
mod model;
mod patches;
mod playbook;
mod timeouts;

pub use self::combined::CombinedFixer;
pub use self::command::{CommandFixer, FixerCommand};
pub use self::fixer::{FaultEvidence, FixRequest, Fixer, Submission, TriedProposal};
pub use self::ideas::{FixSources, PlaybookFixer};
pub use self::memory::{FixMemory, Win};
pub use self::model::ModelFixer;
pub use self::playbook::keyless_recorded_writes;
pub(crate) use self::playbook::why_no_resend;
pub(crate) use self::timeouts::{TIMEOUT_SHARES, Timeouts, why_no_timeout};
