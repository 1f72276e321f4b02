//! Detects whether a change touches prompts or model calls, which a scripted or replayed model cannot test.

use std::path::Path;

use bulwark_common::files::is_code;
use bulwark_core::Target;
use bulwark_runner::workspace::affects_verdicts;

use crate::observation::TrialPair;

const FILES_LISTED: usize = 20;
/// Text that suggests a prompt or a model call. Lines are lowercased and stripped of spaces before matching.
const MODEL_CALL_MARKERS: [&str; 14] = [
    "prompt",
    "instructions=",
    "instructions:",
    "\"system\"",
    "'system'",
    "system=",
    "model=",
    "model:",
    "\"model\"",
    "temperature",
    "max_tokens",
    "completions.create",
    "messages.create",
    "responses.create",
];

/// A file that differs between the sides, with the lines that were added or removed.
pub type ChangedFile = (String, Vec<String>);

fn model_change_in_file((file, lines): &ChangedFile) -> Option<String> {
    if file.to_lowercase().contains("prompt") {
        return Some(format!("`{file}` has changed, and is named as a prompt."));
    }
    let sign_in = |line: &String| {
        let line = line.to_lowercase().replace(' ', "");
        MODEL_CALL_MARKERS.into_iter().find(|sign| line.contains(sign))
    };
    let sign = lines.iter().filter(|_| is_code(file)).find_map(sign_in)?;
    Some(format!("`{file}` has a changed line with `{sign}`."))
}

/// Whether it is one of the files that Bulwark keeps in the target's folder, such as a regression test.
fn is_bulwark_file(target: &Target, file: &str) -> bool {
    // The file's name starts at the repository's root, and the target's folder may lie below that.
    let mut tails = std::iter::successors(Some(file), |tail| Some(tail.split_once('/')?.1));
    !is_code(file)
        && tails.any(|tail| {
            affects_verdicts(target, tail)
                && (target.files.has(tail) || Path::new(tail).extension().is_some_and(|kind| kind == "toml"))
        })
}

pub fn model_changes(target: &Target, files: &[ChangedFile], pairs: &[TrialPair]) -> Vec<String> {
    let user_files = files.iter().filter(|(file, _)| !is_bulwark_file(target, file));
    let mut found: Vec<_> = user_files.filter_map(model_change_in_file).take(FILES_LISTED).collect();
    let clean = pairs.iter().filter(|pair| pair.is_clean());
    let differs = |pair: &&TrialPair| pair.base.first_model_request != pair.change.first_model_request;
    let (differing, all) = (clean.clone().filter(differs).count(), clean.count());
    // With no file changed, the cause is a date or an id in the prompt.
    if 2 * differing > all && !files.is_empty() {
        found.push(format!("The first request to the model differs in {differing} of {all} clean pairs."));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_and_model_calls_are_noticed() {
        let touches =
            |file: &str, line: &str| model_change_in_file(&(file.into(), vec![line.into()])).is_some();
        assert!(touches("prompts/refund.txt", "Be brief."));
        assert!(touches("agent.py", "    model = \"small\","));
        assert!(!touches("agent.py", "timeout = 5"));
        assert!(!touches("README.md", "Set the temperature."));
    }
}
