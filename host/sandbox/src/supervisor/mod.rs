//! The process that holds one sandbox. Its stdin is a socket to Bulwark. When that closes, for whatever reason,
//! it ends every process that it started.

mod children;
mod copy;
#[cfg(target_os = "linux")]
mod filter;
#[cfg(target_os = "linux")]
mod gatekeeper;
#[cfg(target_os = "linux")]
mod in_flight;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod overlay;
#[cfg(target_os = "linux")]
mod overlay_plan;
mod parts;
mod ports;
#[cfg(target_os = "linux")]
mod restrict;
mod serve;

pub use serve::supervise;
