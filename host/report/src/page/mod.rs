//! Reports that are built once from blocks, and rendered for the terminal or as Markdown.

mod audit;
mod blocks;
mod check;
mod costs;
mod gate;
mod models;
pub mod next_step;
mod provenance;
mod rollout;
mod runs;
mod watch;

pub use self::audit::{audit, audit_findings, audit_status};
pub use self::blocks::Page;
pub(crate) use self::blocks::{Block, LINE_CHARS};
pub(crate) use self::check::baseline;
pub use self::check::check;
pub use self::costs::{costs, costs_csv};
pub use self::gate::gate;
pub use self::models::{compilation, generation, leaderboard, self_chaos};
pub(crate) use self::provenance::add_provenance;
pub use self::provenance::{provenance, readback};
pub use self::rollout::rollout;
pub use self::runs::runs;
pub use self::watch::{cases, detector, incident};
