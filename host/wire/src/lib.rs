//! The real network. A native agent runs as a child process, and reaches its trial's layers and
//! backend through loopback listeners, or the real services when it is being recorded.

mod authority;
mod client;
mod command;
mod descriptors;
mod front;
mod isolation;
mod kit;
mod launch;
mod mcp;
mod native;
mod process;
mod record;
mod server;
mod stage;
mod supervisor;
mod upstream;

pub use launch::{INHERITED_VARIABLES, Launch, Reach, is_proxy_variable};
pub use mcp::wrap_mcp_server;
pub use native::NativeAgent;
pub use process::check_isolation;
pub use record::record;
pub use supervisor::{SUPERVISE_COMMAND, supervise};
pub use upstream::Upstream;
