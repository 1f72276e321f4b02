//! One hash of all that can change what a target does, so that an old result is never shown as today's.
//!
//! It takes too many files rather than too few. An unknown fingerprint matches no other fingerprint.

mod native;

use std::collections::BTreeSet;

use bulwark_common::limits::MAX_COMPONENT_BYTES;
use bulwark_common::seed::{Digest, Hasher};
use bulwark_core::Target;
use bulwark_core::fault::FaultPart;
use bulwark_core::target::AgentProgram;
use bulwark_manifest::criteria::Criteria;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::locate::CallLocator;

/// A hash of a target's files. It is unknown if they exceed the limits, and then matches no other.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Fingerprint(Option<Digest>);

impl From<Digest> for Fingerprint {
    fn from(digest: Digest) -> Self {
        Self(Some(digest))
    }
}

impl Fingerprint {
    pub fn of(target: &Target) -> Self {
        let mut hasher = Hasher::default();
        hasher.bytes(target.digest().to_string()).bytes(json!(Criteria::with_all_faults(target)).to_string());
        target.packs.iter().for_each(|pack| _ = hasher.bytes(&pack.bytes));
        for file in components(target) {
            hasher.bytes(file).bytes(target.component(file).unwrap_or_default());
        }
        for file in target.agent.files.iter().flat_map(|folder| target.files.list_all(folder)).flatten() {
            hasher.bytes(&file).bytes(target.files.read(&file, MAX_COMPONENT_BYTES).unwrap_or_default());
        }
        // Weak links and findings point into the source, even where it is not what runs.
        hasher.bytes(json!(CallLocator::new(target).sources()).to_string());
        if target.is_sandboxed() {
            return Self(Some(hasher.digest()));
        }
        Self(native::digest(target).map(|files| hasher.bytes(files.to_string()).digest()))
    }

    pub fn is_known(self) -> bool {
        self.0.is_some()
    }

    pub fn matches(self, other: Self) -> bool {
        self.is_known() && self.0 == other.0
    }
}

/// Lists the component files of the agent, fixes and faults. The criteria already cover the backends.
fn components(target: &Target) -> BTreeSet<&str> {
    let faults = target.faults.iter().flat_map(|fault| &fault.parts).filter_map(FaultPart::layer);
    let offered = target.candidates.iter().flat_map(|candidate| &candidate.fix);
    let layers = target.fixes.iter().chain(offered).chain(faults);
    let mut files: BTreeSet<_> = layers.filter_map(|layer| layer.component.as_deref()).collect();
    if let AgentProgram::Component(file) = &target.agent.program {
        files.insert(file);
    }
    files
}
