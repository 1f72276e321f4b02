//! Runs git in the user's repository. It runs no hook, and never touches their files, index or branch.

mod base;
mod branch;
mod provenance;
mod repository;

pub use self::base::UnpackedCommit;
pub use self::branch::{Branch, CommitContents};
pub use self::provenance::{Commit, EntireCheckpoint, LineProvenance};
pub use self::repository::Repository;
