//! Tests against scratch repositories, and listeners on loopback that each test opens.

pub mod fixtures;
mod git;
mod services;
