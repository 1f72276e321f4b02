//! Saves and loads the result of each pass. A checkpoint is used only if it is intact and its inputs match.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use bulwark_common::SCHEMA;
use bulwark_common::seed::Digest;
use bulwark_runner::Fingerprint;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::evidence::{PropertyResult, UnconfirmedResult};
use crate::finding::{AuditFinding, AuditLead, Claim, DiscardedClaim, Review};
use crate::pass::{AuditPass, PassStatus};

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
    pub reviews: BTreeMap<String, Review>,
    /// The claims by analyst, kept so that an analyst that has answered is not asked again.
    pub claims: BTreeMap<String, Vec<Claim>>,
    /// What the pass should have tested but could not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub doubts: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unconfirmed: Vec<UnconfirmedResult>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub properties: Vec<PropertyResult>,
    /// The owners' properties of which the pass's model wrote no test.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub untested: Vec<String>,
    /// Whether the pass would have done more with a model, so that a run which has one repeats it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacked_model: bool,
    /// Data in the subject's own form. The report shows that of pass 1.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub details: Value,
}

impl PassResult {
    /// Returns the result of a pass that could do nothing, and why.
    pub fn ended(status: PassStatus, why: impl Into<String>) -> Self {
        Self { status, notes: vec![why.into()], ..Self::default() }
    }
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

impl PassCheckpoint {
    /// Parses a checkpoint, or returns `None` if it is damaged.
    fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text)
            .ok()
            .filter(|kept: &Self| kept.schema == SCHEMA && kept.digest == digest(&kept.work))
    }
}

/// Storage for checkpoint files.
pub trait CheckpointStore {
    fn get(&self, file: &str) -> io::Result<Option<String>>;

    /// Writes a file atomically: it appears whole or not at all.
    fn put(&self, file: &str, text: &str) -> io::Result<()>;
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
    /// What each pass last saved, even if the target has changed since.
    last_saved: BTreeMap<AuditPass, PassResult>,
}

impl AuditProgress {
    /// Loads the checkpoints that match this digest, or else the first one's. Reports damaged or lost ones.
    pub fn load(store: &dyn CheckpointStore, basis: Option<Digest>, warn: &dyn Fn(&str)) -> Self {
        let (mut progress, mut absent) = (Self { options_digest: basis, ..Self::default() }, Vec::new());
        for pass in AuditPass::ALL {
            let lost = |pass: AuditPass, how| {
                warn(&format!(
                    "the checkpoint of pass {} is {how}, so the pass counts as not done",
                    pass.number()
                ))
            };
            let Some(text) = store.get(&pass.file()).transpose() else {
                absent.push(pass);
                continue;
            };
            let Some(kept) = text.ok().as_deref().and_then(PassCheckpoint::parse) else {
                lost(pass, "damaged");
                continue;
            };
            progress.last_saved.insert(pass, kept.work.clone());
            if *progress.options_digest.get_or_insert(kept.basis) != kept.basis {
                continue;
            }
            if kept.inputs != progress.inputs_digest(pass) {
                absent
                    .extract_if(.., |input| pass.inputs().contains(input))
                    .for_each(|input| lost(input, "missing"));
            }
            progress.audited_target = kept.subject;
            progress.passes.insert(pass, (kept.inputs, kept.work));
        }
        progress
    }

    /// Returns what a pass saved in an earlier run, on any version of the target. Known failures are retried from it.
    pub fn last_saved(&self, pass: AuditPass) -> Option<&PassResult> {
        self.last_saved.get(&pass)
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

    /// Yields the current result of each pass that has one.
    pub(crate) fn results(&self) -> impl Iterator<Item = &PassResult> {
        AuditPass::ALL.into_iter().filter_map(|pass| self.result(pass))
    }

    /// Stores a pass's result and writes its checkpoint. The result stays in memory even if the write fails.
    pub fn record(
        &mut self,
        store: &dyn CheckpointStore,
        pass: AuditPass,
        work: PassResult,
    ) -> io::Result<()> {
        let (basis, inputs) = (self.options_digest.unwrap_or_default(), self.inputs_digest(pass));
        let subject = self.audited_target.clone();
        let checkpoint =
            PassCheckpoint { schema: SCHEMA, basis, subject, inputs, digest: digest(&work), work };
        let text = serde_json::to_string_pretty(&checkpoint)? + "\n";
        self.passes.insert(pass, (inputs, checkpoint.work));
        store.put(&pass.file(), &text)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[derive(Default)]
    struct InMemory(RefCell<BTreeMap<String, String>>);

    impl CheckpointStore for InMemory {
        fn get(&self, file: &str) -> io::Result<Option<String>> {
            Ok(self.0.borrow().get(file).cloned())
        }

        fn put(&self, file: &str, text: &str) -> io::Result<()> {
            self.0.borrow_mut().insert(file.into(), text.into());
            Ok(())
        }
    }

    fn with_two_passes() -> InMemory {
        let (store, mut progress) = (InMemory::default(), AuditProgress::default());
        for pass in [AuditPass::Reconnaissance, AuditPass::Analysts] {
            progress
                .record(&store, pass, PassResult { notes: vec!["seen".into()], ..PassResult::default() })
                .unwrap();
        }
        store
    }

    /// Returns how many passes count as done, and the warnings.
    fn load(store: &InMemory, basis: Option<Digest>) -> (usize, String) {
        let warnings = RefCell::new(String::new());
        let progress = AuditProgress::load(store, basis, &|warning| warnings.borrow_mut().push_str(warning));
        (progress.results().count(), warnings.into_inner())
    }

    #[test]
    fn checkpoints_count_only_for_the_options_that_made_them() {
        assert_eq!(load(&with_two_passes(), None), (2, String::new()));
        assert_eq!(load(&with_two_passes(), Some(Digest::of("other"))), (0, String::new()));
    }

    #[test]
    fn a_damaged_or_missing_checkpoint_undoes_the_passes_that_read_it() {
        let store = with_two_passes();
        let warning = |how| format!("the checkpoint of pass 1 is {how}, so the pass counts as not done");
        store
            .put("pass-1.json", &store.get("pass-1.json").unwrap().unwrap().replace("seen", "made up"))
            .unwrap();
        assert_eq!(load(&store, None), (0, warning("damaged")));
        store.0.borrow_mut().remove("pass-1.json");
        assert_eq!(load(&store, None), (0, warning("missing")));
    }
}
