//! CEL, for rules, triggers and guards: checked when compiled, and bounded when run.

mod call_fields;
mod cost;
mod error;
mod expression;
mod numbers;
mod rewrite;
pub mod syntax;
mod text;
mod value;

pub use error::EvalError;
pub use expression::{Expression, Scope};
pub use rewrite::VariableRead;
