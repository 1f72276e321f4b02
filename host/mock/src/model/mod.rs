//! A model that follows a recorded conversation by its structure, and reacts by seed when a tool fails.

mod results;
mod script;
mod simulated;
mod unreadable;
mod wording;

pub use simulated::{ModelState, SimulatedModel};
