//! Models: Bulwark's own client, live models in trials, and the one ledger that every call goes through.

mod client;
mod faulted_transport;
mod json;
mod live;
mod model;
mod price;
mod prompt;
mod retry;
mod spend_ledger;
mod transport;

pub use client::{AskError, ModelClient};
pub use faulted_transport::{CLIENT_MANIFEST, FaultedTransport, ModelScript};
pub use live::{LiveModels, LiveOptions};
pub use model::{ModelConfig, ModelProtocol, ModelRole, is_key_variable};
pub use price::Price;
pub use prompt::ModelPrompt;
pub use spend_ledger::{ModelSpend, SpendLedger};
pub use transport::Transport;

/// Reads an environment variable. An empty one counts as unset, since CI leaves secrets empty for forks.
fn env_var(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}
