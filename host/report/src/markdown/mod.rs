//! Markdown, for a run's folder and for pull requests.

mod postmortem;
mod pull_request;
mod text;

pub use self::postmortem::{WeakLinkProvenance, postmortem};
pub use self::pull_request::{pull_request, remaining_risk};
pub use self::text::escape;
