//! A project on GitHub or GitLab, and its pull or merge requests.

mod comment;
mod find;
mod hosted;

pub use self::comment::check_key;
pub use self::hosted::{HostedProject, PullRequest};
