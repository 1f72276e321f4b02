//! The real network: one client, one retry loop, and the proxy with its certificate authority.

mod authority;
pub mod client;
mod connect;
mod handler;
pub mod loopback;
mod proxy;
pub mod relay;
mod retry;
#[cfg(test)]
mod tests;
mod trust;

pub use authority::CertificateAuthority;
pub use handler::{ProxyHandler, ProxyRequest, ProxyResponse, ResponseFuture, empty_response, text_response};
pub use proxy::{Proxy, ServiceListener};
pub use retry::{retry, retry_after, retry_with_pause};
