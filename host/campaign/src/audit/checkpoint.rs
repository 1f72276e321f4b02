//! What each pass leaves behind. A checkpoint counts only if it is whole, and follows from the very inputs at hand.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bulwark_core::SCHEMA;
use bulwark_core::seed::Digest;
use serde::{Deserialize, Serialize};

use super::finding::{Discarded, Finding, Lead};
use crate::fingerprint::Fingerprint;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    Reconnaissance = 1,
    Analysts,
    Gate,
    Swarm,
    Exhaustive,
    Review,
}

impl Pass {
    pub const ALL: [Self; 6] =
        [Self::Reconnaissance, Self::Analysts, Self::Gate, Self::Swarm, Self::Exhaustive, Self::Review];

    pub fn number(self) -> u8 {
        self as u8
    }

    pub fn name(self) -> &'static str {
        ["reconnaissance", "analysts", "gate", "swarm", "exhaustive", "review"][self as usize - 1]
    }

    /// The passes that it reads.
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
pub enum Status {
    #[default]
    Done,
    /// It needs a model, and there is none.
    Skipped,
    /// Its model gave no usable answer, or not all of them.
    Incomplete,
    Pending,
}

/// What a pass found.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Work {
    pub status: Status,
    pub notes: Vec<String>,
    /// For the gate, the analysts' faults that it has ever confirmed.
    pub leads: Vec<Lead>,
    pub findings: Vec<Finding>,
    pub discarded: Vec<Discarded>,
    /// By a finding's id.
    pub reviews: BTreeMap<String, super::finding::Review>,
    /// By analyst, so that one who has answered is not paid again.
    pub claims: BTreeMap<String, Vec<super::analysts::Claim>>,
    /// What the pass set out to test, and did not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub doubts: Vec<String>,
}

/// The target as it was audited.
#[derive(Clone, Serialize, Deserialize)]
pub struct Subject {
    pub fingerprint: Fingerprint,
    /// Those that `--pack` named.
    pub packs: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct Checkpoint {
    schema: u32,
    /// Of the target and the options.
    basis: Digest,
    /// Bulwark 0.1 kept none, so its audits cannot be told to be of today's target.
    #[serde(default)]
    subject: Option<Subject>,
    inputs: Digest,
    digest: Digest,
    work: Work,
}

/// Where checkpoints are kept.
pub trait Shelf {
    fn get(&self, file: &str) -> std::io::Result<Option<String>>;

    /// The file appears whole or not at all.
    fn put(&self, file: &str, text: &str) -> std::io::Result<()>;
}

fn digest(work: &Work) -> Digest {
    Digest::of(serde_json::to_vec(work).expect("plain data"))
}

/// The work of one audit so far.
#[derive(Default)]
pub struct Progress {
    basis: Option<Digest>,
    pub subject: Option<Subject>,
    passes: BTreeMap<Pass, (Digest, Work)>,
    /// The leads that the last gate kept, whatever has changed since.
    pub(super) confirmed_before: Vec<Lead>,
}

impl Progress {
    /// With no `basis`, that of the first checkpoint is taken. `tell` hears of each that is damaged or missing.
    pub fn load(shelf: &dyn Shelf, basis: Option<Digest>, tell: &dyn Fn(&str)) -> Self {
        let (mut progress, mut absent) = (Self { basis, ..Self::default() }, Vec::new());
        for pass in Pass::ALL {
            let read = |text: String| {
                serde_json::from_str(&text)
                    .ok()
                    .filter(|kept: &Checkpoint| kept.schema == SCHEMA && kept.digest == digest(&kept.work))
            };
            let kept = shelf.get(&pass.file()).map(|text| text.map(read));
            if let (Pass::Gate, Ok(Some(Some(kept)))) = (pass, &kept) {
                progress.confirmed_before.clone_from(&kept.work.leads);
            }
            match kept {
                Ok(None) => absent.push(pass),
                Ok(Some(Some(kept))) if *progress.basis.get_or_insert(kept.basis) == kept.basis => {
                    for lost in absent.extract_if(.., |lost| {
                        pass.inputs().contains(lost) && kept.inputs != progress.inputs(pass)
                    }) {
                        tell(&format!(
                            "the checkpoint of pass {} is missing, so the pass counts as not done",
                            lost.number()
                        ));
                    }
                    progress.subject = kept.subject;
                    progress.passes.insert(pass, (kept.inputs, kept.work));
                }
                Ok(Some(Some(_))) => {}
                _ => tell(&format!(
                    "the checkpoint of pass {} is damaged, so the pass counts as not done",
                    pass.number()
                )),
            }
        }
        progress
    }

    pub fn forget(&mut self, is_to_go: impl Fn(Pass) -> bool) {
        self.passes.retain(|pass, _| !is_to_go(*pass));
    }

    fn inputs(&self, pass: Pass) -> Digest {
        let digests: Vec<_> = pass.inputs().iter().map(|input| self.work(*input).map(digest)).collect();
        Digest::of(serde_json::to_vec(&digests).expect("plain data"))
    }

    /// `None` unless it was done on what the earlier passes hold now.
    pub fn work(&self, pass: Pass) -> Option<&Work> {
        self.passes.get(&pass).filter(|(inputs, _)| *inputs == self.inputs(pass)).map(|(_, work)| work)
    }

    /// The work is kept in memory even if it cannot be written.
    pub fn record(&mut self, shelf: &dyn Shelf, pass: Pass, work: Work) -> std::io::Result<()> {
        let (basis, inputs) = (self.basis.unwrap_or_default(), self.inputs(pass));
        let checkpoint = Checkpoint {
            schema: SCHEMA,
            basis,
            subject: self.subject.clone(),
            inputs,
            digest: digest(&work),
            work,
        };
        let text = serde_json::to_string_pretty(&checkpoint)? + "\n";
        self.passes.insert(pass, (inputs, checkpoint.work));
        shelf.put(&pass.file(), &text)
    }
}
