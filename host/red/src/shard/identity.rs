//! What the shards of one run have in common.

use std::collections::BTreeMap;

use bulwark_common::seed::Digest;
use bulwark_core::fault::{Fault, PartAction};
use bulwark_runner::{Fingerprint, TrialSet};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Red;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunIdentity {
    pub bulwark: String,
    pub engine: String,
    pub target: String,
    pub seed: u64,
    pub trials: u64,
    pub manifest: Digest,
    pub components: BTreeMap<String, Digest>,
    /// Each fault's name and hash, in the order in which they ran.
    faults: Vec<(String, Digest)>,
    pub fingerprint: Fingerprint,
    /// The hash of the clean trials that all shards run, if repeatable. It catches any other difference.
    clean_trials: Option<Digest>,
}

fn digest_of(fault: &Fault) -> Digest {
    let parts = fault.parts.iter().map(|part| match &part.action {
        PartAction::Layer(layer) => json!([part.name, part.at, layer]),
        PartAction::State(state) => json!([part.name, part.at, state.rate, state.service, state.with]),
    });
    Digest::of(json!([fault.implicit, fault.pick, parts.collect::<Vec<_>>()]).to_string())
}

impl RunIdentity {
    pub(super) fn of(red: &Red, trials: TrialSet) -> Self {
        let (runner, target) = (red.runner, &*red.runner.target);
        let faults = runner.definitions().map(|fault| (fault.name.clone(), digest_of(fault)));
        Self {
            bulwark: env!("CARGO_PKG_VERSION").into(),
            engine: bulwark_sim::ENGINE.into(),
            target: target.name.clone(),
            seed: trials.seed,
            trials: trials.count,
            manifest: target.digest(),
            components: runner.component_digests(&runner.original_stack),
            faults: faults.collect(),
            fingerprint: runner.fingerprint(),
            clean_trials: (target.is_component() && !target.has_live_model()).then_some(red.profile_digest),
        }
    }

    pub(super) fn fault_names(&self) -> Vec<&str> {
        self.faults.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// Describes the first difference between two runs, if there is one.
    pub(super) fn difference(&self, other: &Self) -> Option<String> {
        let shown = |run: &Self| {
            [
                ("the version of Bulwark", format!("{} with {}", run.bulwark, run.engine)),
                ("the target", run.target.clone()),
                ("`--seed`", run.seed.to_string()),
                ("`--trials`", run.trials.to_string()),
            ]
        };
        let mut pairs = shown(self).into_iter().zip(shown(other));
        if let Some(((what, ours), (_, theirs))) = pairs.find(|(ours, theirs)| ours != theirs) {
            return Some(format!("{what}: {ours} against {theirs}"));
        }
        let (ours, theirs) = (self.fault_names(), other.fault_names());
        let lone = ours.iter().chain(&theirs).find(|name| ours.contains(name) != theirs.contains(name));
        let changed = self.faults.iter().zip(&other.faults).find(|(ours, theirs)| ours != theirs);
        let mut files = self.components.keys().chain(other.components.keys());
        let rebuilt = files.find(|file| self.components.get(*file) != other.components.get(*file));
        Some(if self.manifest != other.manifest {
            "the manifest".into()
        } else if let Some(name) = lone {
            format!("their faults: only one has `{name}`")
        } else if let Some(((name, _), _)) = changed {
            format!("the fault `{name}`")
        } else if let Some(file) = rebuilt {
            format!("the contents of {file}")
        } else if !self.fingerprint.is_known() || !other.fingerprint.is_known() {
            "what cannot be told, since the target's files are too many or too large to compare".into()
        } else if !self.fingerprint.matches(other.fingerprint) {
            "the target's files, such as its source, its prompts or its cassettes".into()
        } else if self.clean_trials != other.clean_trials {
            "what the same clean trials did".into()
        } else {
            return None;
        })
    }
}
