//! Collects what an import leaves out, grouped by reason, so that the user is told of all of it.

use std::collections::BTreeMap;

use bulwark_common::text::{clip, count, join_limited};

const CALL_CHARS: usize = 80;
const CALLS_NAMED: usize = 3;

#[derive(Default)]
pub struct LeftOut(BTreeMap<String, Vec<String>>);

impl LeftOut {
    /// Records that `call` was left out. `reason` completes the sentence "left out 3 calls …".
    pub fn add(&mut self, reason: impl Into<String>, call: &str) {
        self.0.entry(reason.into()).or_default().push(clip(call, CALL_CHARS));
    }

    /// Returns one note for each reason. `noun` names one item, such as "call".
    pub fn notes(&self, noun: &str) -> Vec<String> {
        let note = |(reason, calls): (&String, &Vec<String>)| {
            let number = count(calls.len() as u64, noun);
            format!("left out {number} {reason}: {}", join_limited(calls, CALLS_NAMED))
        };
        self.0.iter().map(note).collect()
    }
}
