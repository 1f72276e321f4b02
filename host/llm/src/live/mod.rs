//! Live models in trials. The host makes each call and holds the key. Each answer is saved by its request
//! and sample number, so trials that share a conversation pay for it once, and all of them replay offline.

mod aws;
mod call;
mod meter;
mod models;
mod samples;

pub use models::{LiveModels, LiveOptions};
