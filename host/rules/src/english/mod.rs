//! Compiles English rules to checks by pattern, with no model, and explains checks in English.

mod endpoint_finder;
mod explain;
mod parts;
mod patterns;
mod sentence;

pub use self::explain::{explain, explain_condition};
pub use self::patterns::PATTERNS;
pub use self::sentence::compile;
