//! The `[contracts]` table of a Foundry project's `bulwark.toml`.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};

use bulwark_audit::AuditPass;
use serde::Deserialize;

const DEFAULT_MAX_CALLS: u32 = 200;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Manifest {
    #[serde(rename = "schema")]
    _schema: Option<u32>,
    pub name: Option<String>,
    pub contracts: Settings,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    /// The files and folders to audit. If it is empty, Forge's `src` is audited.
    pub scope: Vec<String>,
    pub exclude: Vec<String>,
    /// The names of the contracts that matter most. Models are shown them first.
    pub core: Vec<String>,
    pub properties: Option<String>,
    pub context: Vec<String>,
    pub known_issues: Vec<String>,
    pub attack_patterns: Vec<String>,
    /// The environment variables of the project's own tests.
    pub env: BTreeMap<String, String>,
    pub analysts: ModelSettings,
    pub proofs: ProofSettings,
    pub fuzzing: FuzzSettings,
    pub symbolic: SymbolicSettings,
    pub review: ModelSettings,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ModelSettings {
    model: Option<String>,
    max_calls: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ProofSettings {
    model: Option<String>,
    max_calls: Option<u32>,
    /// The functions by which anyone can be given a role, so that a test's setup may call them for the attacker.
    pub open_roles: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct FuzzSettings {
    model: Option<String>,
    max_calls: Option<u32>,
    pub runs: Option<NonZeroU32>,
    pub depth: Option<NonZeroU16>,
    pub timeout_s: Option<NonZeroU32>,
    pub skip: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct SymbolicSettings {
    model: Option<String>,
    max_calls: Option<u32>,
    pub loop_bound: Option<NonZeroU16>,
    pub timeout_s: Option<NonZeroU32>,
    pub skip: Vec<String>,
}

impl Settings {
    /// Returns the model that is named for a pass, and how many questions the pass may ask.
    pub fn model_of(&self, pass: AuditPass) -> (Option<&str>, u32) {
        let (model, max_calls) = match pass {
            AuditPass::Reconnaissance => return (None, 0),
            AuditPass::Analysts => (&self.analysts.model, self.analysts.max_calls),
            AuditPass::Gate => (&self.proofs.model, self.proofs.max_calls),
            AuditPass::Swarm => (&self.fuzzing.model, self.fuzzing.max_calls),
            AuditPass::Exhaustive => (&self.symbolic.model, self.symbolic.max_calls),
            AuditPass::Review => (&self.review.model, self.review.max_calls),
        };
        (model.as_deref(), max_calls.unwrap_or(DEFAULT_MAX_CALLS))
    }
}
