//! Reads `bulwark.toml` into a target. Each error points at the line that caused it.

mod agent;
mod builds;
mod catalogue;
mod checks;
mod compile;
pub mod criteria;
mod endpoints;
mod faults;
mod json_schema;
mod layers;
mod load;
mod lock;
pub mod pack_text;
mod packs;
mod raw_fault;
mod schema;
mod server;
mod services;
#[cfg(test)]
mod tests;
mod validate;
pub mod wasm;

pub use self::builds::build_specs;
pub use self::checks::compile_check;
pub use self::compile::{PackedFault, compile_pack};
pub use self::endpoints::infer_api;
pub use self::json_schema::{SchemaKind, json_schema};
pub use self::layers::SELECTORS;
pub use self::load::{blank_target, load, load_agent_only};
pub use self::lock::{LockedRule, RULES_LOCK, lock_text, locked_rules};
pub use self::packs::{FAULTS_FOLDER, PLAYBOOKS_FOLDER, PackLayer, PackSources};
pub use self::raw_fault::SPEC_KEYS;
pub use self::services::SAMPLES_FOLDER;
