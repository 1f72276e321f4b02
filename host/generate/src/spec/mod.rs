//! Validates and confirms fault specs that a model wrote.

mod confirm;
mod duplicates;
mod parse;

pub use self::confirm::{ConfirmedFailure, Unconfirmed, confirm};
pub use self::duplicates::find_duplicate;
pub use self::parse::{name_of, parse_fault, single_part_fault, spec_instructions};
