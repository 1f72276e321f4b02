//! Model APIs. `apis.rs` describes each one, and the other files read calls by those descriptions.

mod apis;
mod calls;
mod description;
mod usage;

pub use apis::{Api, all};
pub use calls::*;
pub use description::{ModelApi, Question};
pub use usage::*;
