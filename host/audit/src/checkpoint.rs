//! Saves and loads the result of each pass. A checkpoint is used only if it is intact and its inputs match.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bulwark_common::SCHEMA;
use bulwark_common::seed::Digest;
use bulwark_runner::fingerprint::Fingerprint;
use serde::{Deserialize, Serialize};

use crate::finding::{AuditFinding, AuditLead, DiscardedClaim};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AuditPass {
    Reconnaissance = 1,
    Analysts,
    Gate,
    Swarm,
    Exhaustive,
    Review,
}

impl AuditPass {
    pub const ALL: [Self; 6] =
        [Self::Reconnaissance, Self::Analysts, Self::Gate, Self::Swarm, Self::Exhaustive, Self::Review];

    pub fn number(self) -> u8 {
        self as u8
    }

    pub fn name(self) -> &'static str {
        ["reconnaissance", "analysts", "gate", "swarm", "exhaustive", "review"][self as usize - 1]
    }

    /// Returns the passes whose results this pass reads.
    fn inputs(self) -> &'static [Self] {
        match self {
            Self::Reconnaissance | Self::Swarm | Self::Exhaustive => &[],
            Self::Analysts => &[Self::Reconnaissance],
            Self::Gate => &[Self::Reconnaissance, Self::Analysts],
            Self::Review => &[Self::Gate, Self::Swarm, Self::Exhaustive],
        }
    }

    pub fn file(self) -> String {
        format!("pass-{}.json", self.number())
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PassStatus {
    #[default]
    Done,
    /// The pass needs a model, and none is set up.
    Skipped,
    /// Some or all of the model's answers were unusable.
    Incomplete,
    Pending,
}

/// What a pass found.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PassResult {
    pub status: PassStatus,
    pub notes: Vec<String>,
    /// Leads for pass 3 to test. In pass 3's own result, the analysts' faults that it has ever confirmed.
    pub leads: Vec<AuditLead>,
    pub findings: Vec<AuditFinding>,
    pub discarded: Vec<DiscardedClaim>,
    /// The reviewer's opinions, by finding id.
    pub reviews: BTreeMap<String, crate::finding::Review>,
    /// The claims by analyst, kept so that an analyst that has answered is not asked again.
    pub claims: BTreeMap<String, Vec<crate::analysts::Claim>>,
    /// What the pass should have tested but could not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub doubts: Vec<String>,
}

/// Identifies the version of the target that was audited.
#[derive(Clone, Serialize, Deserialize)]
pub struct AuditedTarget {
    pub fingerprint: Fingerprint,
    /// The packs that `--pack` named.
    pub packs: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct PassCheckpoint {
    schema: u32,
    /// The digest of the target and the audit's options.
    basis: Digest,
    /// What was audited. Bulwark 0.1 did not save it, so its audits cannot be matched to a target.
    #[serde(default)]
    subject: Option<AuditedTarget>,
    inputs: Digest,
    digest: Digest,
    work: PassResult,
}

/// Storage for checkpoint files.
pub trait CheckpointStore {
    fn get(&self, file: &str) -> std::io::Result<Option<String>>;

    /// Writes a file atomically: it appears whole or not at all.
    fn put(&self, file: &str, text: &str) -> std::io::Result<()>;
}

fn digest(work: &PassResult) -> Digest {
    Digest::of(serde_json::to_vec(work).expect("plain data"))
}

/// The results of the passes that an audit has run so far.
#[derive(Default)]
pub struct AuditProgress {
    options_digest: Option<Digest>,
    pub audited_target: Option<AuditedTarget>,
    passes: BTreeMap<AuditPass, (Digest, PassResult)>,
    /// The leads that pass 3 last saved. They are loaded even if the target has changed since.
    pub(super) confirmed_before: Vec<AuditLead>,
}

impl AuditProgress {
    /// Loads the checkpoints that match this digest, or else the first one's. Reports damaged or lost ones.
    pub fn load(store: &dyn CheckpointStore, basis: Option<Digest>, warn: &dyn Fn(&str)) -> Self {
        let (mut progress, mut absent) = (Self { options_digest: basis, ..Self::default() }, Vec::new());
        for pass in AuditPass::ALL {
            let read = |text: String| {
                serde_json::from_str(&text).ok().filter(|kept: &PassCheckpoint| {
                    kept.schema == SCHEMA && kept.digest == digest(&kept.work)
                })
            };
            let kept = store.get(&pass.file()).map(|text| text.map(read));
            if let (AuditPass::Gate, Ok(Some(Some(kept)))) = (pass, &kept) {
                progress.confirmed_before.clone_from(&kept.work.leads);
            }
            match kept {
                Ok(None) => absent.push(pass),
                Ok(Some(Some(kept))) if *progress.options_digest.get_or_insert(kept.basis) == kept.basis => {
                    for lost in absent.extract_if(.., |lost| {
                        pass.inputs().contains(lost) && kept.inputs != progress.inputs_digest(pass)
                    }) {
                        warn(&format!(
                            "the checkpoint of pass {} is missing, so the pass counts as not done",
                            lost.number()
                        ));
                    }
                    progress.audited_target = kept.subject;
                    progress.passes.insert(pass, (kept.inputs, kept.work));
                }
                Ok(Some(Some(_))) => {}
                _ => warn(&format!(
                    "the checkpoint of pass {} is damaged, so the pass counts as not done",
                    pass.number()
                )),
            }
        }
        progress
    }

    pub fn forget(&mut self, should_forget: impl Fn(AuditPass) -> bool) {
        self.passes.retain(|pass, _| !should_forget(*pass));
    }

    fn inputs_digest(&self, pass: AuditPass) -> Digest {
        let digests: Vec<_> = pass.inputs().iter().map(|input| self.result(*input).map(digest)).collect();
        Digest::of(serde_json::to_vec(&digests).expect("plain data"))
    }

    /// Returns a pass's result, or `None` if it has not run on the current results of its input passes.
    pub fn result(&self, pass: AuditPass) -> Option<&PassResult> {
        self.passes.get(&pass).filter(|(inputs, _)| *inputs == self.inputs_digest(pass)).map(|(_, work)| work)
    }

    /// Stores a pass's result and writes its checkpoint. The result stays in memory even if the write fails.
    pub fn record(
        &mut self,
        store: &dyn CheckpointStore,
        pass: AuditPass,
        work: PassResult,
    ) -> std::io::Result<()> {
        let (basis, inputs) = (self.options_digest.unwrap_or_default(), self.inputs_digest(pass));
        let checkpoint = PassCheckpoint {
            schema: SCHEMA,
            basis,
            subject: self.audited_target.clone(),
            inputs,
            digest: digest(&work),
            work,
        };
        let text = serde_json::to_string_pretty(&checkpoint)? + "\n";
        self.passes.insert(pass, (inputs, checkpoint.work));
        store.put(&pass.file(), &text)
    }
}
