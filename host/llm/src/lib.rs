//! Models: Bulwark's own client, live models in trials, and the one ledger that every call goes through.

mod client;
mod faulted;
mod json;
mod ledger;
mod live;
mod model;
mod price;
mod prompt;
mod retry;
mod transport;

pub use client::{Client, Trouble};
pub use faulted::{CLIENT_MANIFEST, Faulted, Script};
pub use ledger::{Ledger, Spent};
pub use live::{LiveModels, Policy};
pub use model::{Model, Protocol, Role, is_key_variable};
pub use price::Price;
pub use prompt::Prompt;
pub use transport::Transport;

/// Reads an environment variable. An empty one counts as unset, since CI leaves secrets empty for forks.
fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}
