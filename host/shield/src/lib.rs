//! Shield: a target's fixes in front of an agent in production, as a proxy around one command or as a server.

mod api;
mod control;
mod egress;
mod holds;
pub mod limits;
mod originals;
mod refusal;
mod request;
mod runs;
mod serve;
mod services;
mod shield;
#[cfg_attr(not(unix), path = "no_signals.rs")]
mod signals;
mod tap;
#[cfg(test)]
mod tests;
mod wrap;

pub use control::{CONTROL_TOKEN_VARIABLE, ControlApi};
pub use serve::{ShieldServerOptions, TOKEN_VARIABLE, serve};
pub use shield::{Shield, ShieldSettings};
pub use wrap::wrap;
