//! Audits the contracts of a Foundry project with Forge, Slither and Halmos, in the audit's six passes.
//!
//! Every tool runs in a sandbox, on a copy of the project. Every finding has a Forge test that has run:
//! an attack that works, or the replay of a counterexample.
//!
//! Solidity that a model wrote is checked twice. `model_source` reads its text and its syntax tree, and
//! `cheats` judges the trace of what it did, which no spelling of a call can hide.

mod access;
mod analysts;
mod asker;
mod assertions;
mod ast;
mod audit;
mod auditor;
mod calldata;
mod cheats;
mod compiled;
mod counterexample;
mod digest;
mod engine;
mod forge;
mod fuzzing;
mod inventory;
mod lead;
mod limits;
mod model_source;
mod model_tests;
mod project;
mod prompts;
mod proofs;
mod properties;
mod property_tests;
mod reconnaissance;
mod replay;
mod rerun;
mod review;
mod scope;
mod settings;
mod suspect;
mod symbolic;
mod tools;
mod trace;
mod variables;
mod workspace;

pub use audit::ContractOptions;
pub use auditor::{ContractAuditor, PASS_NAMES};
pub use project::{Project, is_project};
pub use rerun::{Rerun, rerun};
pub use tools::Tool;
pub use variables::forge_variables;
pub use workspace::ToolOptions;
