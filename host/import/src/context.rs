//! What an import is given, and what it returns.

use std::collections::BTreeMap;

use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_redact::{Leftover, Scrubber};

use crate::attacks::ChosenAttack;
use crate::environment::AgentVariable;
use crate::manifest::DraftManifest;

/// Reads a file by its path relative to the folder of the imported file.
pub type ReadRelativeFile<'a> = &'a dyn Fn(&str) -> Result<Vec<u8>, InputError>;

/// The inputs to an import other than the calls: the target so far, and what is known of the agent.
pub struct ImportContext<'a> {
    /// The target's folder.
    pub files: &'a Files,
    pub manifest: DraftManifest,
    /// The variables that the agent ran with. Their secrets must already be known to the scrubber.
    pub environment: BTreeMap<String, String>,
    /// All of the agent's source code, as one text.
    pub source: String,
    pub keep: &'a [String],
    pub scrub: &'a [String],
}

/// The result of an import: the text of the files to write, and what to tell the user.
#[derive(Default)]
pub struct DraftTarget {
    pub manifest: String,
    /// The text of each new cassette, keyed by its path in the target. None of the files exists yet.
    pub cassettes: BTreeMap<String, String>,
    /// The tasks that were recorded, as the manifest lists them.
    pub tasks: Vec<Vec<String>>,
    /// The agent's answer to each of those tasks, scrubbed.
    pub answers: Vec<String>,
    /// What the user should check or add.
    pub notes: Vec<String>,
    pub attacks: Vec<ChosenAttack>,
    /// How many calls were recorded.
    pub calls: usize,
    /// What scrubbing left that still looks like a secret or a person.
    pub leftovers: Vec<Leftover>,
    /// The variables that the agent ran with and showed no sign of needing.
    pub unused_variables: Vec<AgentVariable>,
}

/// Creates a scrubber that leaves `keep` and the words of `source` as they are, and replaces `scrub`.
pub fn new_scrubber(keep: &[String], source: &str, scrub: &[String]) -> Scrubber {
    let mut scrubber = Scrubber::default();
    keep.iter().for_each(|value| scrubber.keep(value));
    scrubber.exempt_source_words(source);
    scrub.iter().for_each(|value| scrubber.learn_personal(value));
    scrubber
}

/// Whether `--only` lets a call through.
pub fn is_wanted(only: &[String], method: &str, url: &str) -> bool {
    let call = format!("{method} {url}").to_lowercase();
    only.is_empty() || only.iter().any(|text| call.contains(&text.to_lowercase()))
}
