//! Removes secrets and personal data from anything that is about to be stored, shown or sent.
//!
//! A [`Scrubber`] knows the process's secrets, and learns more values from the fields that name them. It
//! replaces those everywhere, as well as any value whose field name or pattern marks it as sensitive.
//!
//! `walk` takes a text apart through every container and encoding, and `stand_ins` makes the replacements.
//! `scripts/secret-shapes.py` writes the shapes of known keys from Gitleaks' rules.
//!
//! - The secrets of the agent's environment and `.env` files are known to the whole process, so no caller has
//!   to pass them along.
//! - A native trial is scrubbed once, just after its verdict, so nothing that is made from it can hold a
//!   secret.
//! - Where text leaves the process, known secrets are removed once more, by value alone. That cannot garble
//!   what Bulwark wrote.

mod bodies;
mod containers;
mod edits;
mod encoded;
mod json;
mod kinds;
mod known;
mod learn;
mod leftovers;
mod names;
mod parsed;
mod patterns;
mod process;
mod scrubber;
mod stand_ins;
mod streams;
mod values;
mod walk;

pub use leftovers::{Leftover, LeftoverFinder, LeftoverKind};
pub use names::is_secret_name;
pub use process::{
    hide_secrets, process_environment, remember_secret, remember_variables, without_earlier_secrets,
    without_known_secrets, without_secrets,
};
pub use scrubber::Scrubber;
pub use stand_ins::{SECRET_STAND_IN, marked_stand_ins_in, stand_ins_in, without_marks};
