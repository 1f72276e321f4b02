//! The real network: one client, one retry policy, and the proxy with its certificate authority.

pub mod authority;
pub mod client;
pub mod handler;
pub mod loopback;
pub mod proxy;
pub mod relay;
