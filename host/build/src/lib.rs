//! Builds a target's components from their sources, and knows when they are stale.
//!
//! A build runs the target's own code outside any sandbox, so nothing here starts unless the user asks.

mod builder;
mod command;
pub mod embedded;
mod job;
mod python;
mod requirements;
mod rust;
mod stamp;
#[cfg(test)]
mod tests;
mod toolchains;
mod typescript;
pub mod vendor;

pub use self::builder::check_sources;
pub use self::requirements::BuildRequirement;
pub use self::stamp::stale_reason;
pub use self::toolchains::ComponentBuilder;
