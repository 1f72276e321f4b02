//! The dashboard and its API. Each run is a child process, so that one can be cancelled at once,
//! and cannot take the server down.

mod access;
mod app;
mod cases;
mod child;
mod error;
mod limits;
mod live_runs;
mod options;
mod run_request;
mod runs;
mod server;
mod trial;

pub use self::options::{DashboardOptions, ServedTarget, TOKEN_VARIABLE};
pub use self::server::serve;
