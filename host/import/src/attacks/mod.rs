//! Chooses the faults that fit what a recording shows, each with the rule or goal that tells careless from sound.

mod batch;
mod choose;
mod job;
mod login;
mod model;
mod plan;
mod reads;

pub use choose::choose_attacks;
pub use login::session_ids;
pub use plan::{ChosenAttack, Findings};
