//! The run store: `.bulwark`, or the folder that `--out` names.
//!
//! Whatever is written is first completed under `tmp/` and then renamed into place, so a killed
//! run leaves nothing half-written where a reader looks.

pub mod costs;
mod failures;
mod headline;
mod history;
mod memory;
mod record;
pub mod run_files;
mod runs;
mod store;
mod stored;
mod target_folder;
#[cfg(test)]
mod tests;
mod unfinished;

pub use self::headline::Headline;
pub use self::record::{RunId, RunRecord, RunUsage, is_run_id, now, seconds_since};
pub use self::runs::{ListedRun, StoredFix};
pub use self::store::{DEFAULT_OUT, Store};
pub use self::target_folder::{AUDITS, GENERATED, TargetFolder};
pub use self::unfinished::{RunStatus, UnfinishedRun};
