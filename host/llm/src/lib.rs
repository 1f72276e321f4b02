//! Models: Bulwark's own client, live models in trials, and the one ledger that every call goes through.

mod client;
mod faulted_transport;
mod json;
mod live;
mod model;
mod price;
mod prompt;
mod retry_policy;
mod spend_ledger;
mod transport;

pub use client::{AskError, ModelClient};
pub use faulted_transport::{CLIENT_MANIFEST, FaultedTransport, ModelScript};
pub use live::{LiveModels, LiveOptions};
pub use model::{ModelConfig, ModelRole, is_key_variable};
pub use price::Price;
pub use prompt::ModelPrompt;
pub use spend_ledger::{ModelSpend, SpendLedger};
pub use transport::Transport;
