//! Judges several proposals on the same seeds. Of those that pass, the cheapest wins.

use std::collections::BTreeSet;

use anyhow::Result;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_common::seed::Digest;
use bulwark_runner::loaded_fault::LoadedFault;
use bulwark_runner::runner::LoadedStack;
use bulwark_runner::stack::Proposal;

use super::{Judge, JudgeRequest, Judgement};
use crate::blue::Submission;

/// Overheads are rounded to this step, so that size decides between proposals that differ only by noise.
const OVERHEAD_STEP: f64 = 0.01;
const NATIVE_OVERHEAD_STEP: f64 = 0.1;

impl Judge<'_> {
    /// Measures a proposal: the bytes of its configuration, and of the lines that it adds or removes.
    fn size_bytes(&self, current: &LoadedStack, proposal: &Proposal) -> usize {
        let changed = |(path, new): (&String, &String)| {
            let on_disk =
                || String::from_utf8(self.runner.target.files.read(path, MAX_TEXT_FILE_BYTES).ok()?).ok();
            let old = current.config.edits.get(path).cloned().or_else(on_disk).unwrap_or_default();
            let [old, new] = [&old, new].map(|text| text.lines().collect::<BTreeSet<_>>());
            old.symmetric_difference(&new).map(|line| line.len()).sum::<usize>()
        };
        let configured = proposal.fixes.iter().map(|fix| serde_json::to_vec(fix).expect("plain data").len());
        configured.chain(proposal.edits.iter().map(changed)).sum()
    }

    /// Judges each entry, and accepts at most one. Seeds derive from all entries, so none can tune to them.
    pub fn judge_all(
        &self,
        number: u64,
        fault: &LoadedFault,
        current: &LoadedStack,
        entries: &[Submission],
    ) -> Result<Vec<Judgement>> {
        let mut combined_digest = Digest::default();
        entries
            .iter()
            .flat_map(|entry| &entry.proposal)
            .for_each(|proposal| combined_digest += current.config.with(proposal).digest());
        let judge_entry = |entry: &Submission| match &entry.proposal {
            Ok(proposal) => {
                self.judge_among(combined_digest, JudgeRequest { number, fault, current, proposal })
            }
            Err(reason) => Ok(Judgement::refused(reason)),
        };
        let mut judgements = entries.iter().map(judge_entry).collect::<Result<Vec<_>>>()?;
        let step = if self.runner.target.has_virtual_time() { OVERHEAD_STEP } else { NATIVE_OVERHEAD_STEP };
        let cost = |(index, (entry, judgement)): (usize, (&Submission, &Judgement))| {
            let (overhead, proposal) =
                (judgement.accepted.as_ref().and(judgement.overhead)?, entry.proposal.as_ref().ok()?);
            let steps = ((overhead.latency.max(0.0) + overhead.steps.max(0.0)) / step).round() as u64;
            Some((steps, self.size_bytes(current, proposal), index))
        };
        let mut costs: Vec<_> = entries.iter().zip(&judgements).enumerate().filter_map(cost).collect();
        costs.sort();
        let in_words = |(steps, bytes, _): (u64, usize, usize)| {
            format!("{:.0}% of overhead and {bytes} bytes", steps as f64 * step * 100.0)
        };
        for &loser in costs.iter().skip(1) {
            let (winner, judgement) = (&entries[costs[0].2].fixer, &mut judgements[loser.2]);
            (judgement.accepted, judgement.lost_on_cost) = (None, true);
            judgement.reasons = vec![format!(
                "It passes, at {}. That of {winner} does too, at {}.",
                in_words(loser),
                in_words(costs[0])
            )];
        }
        Ok(judgements)
    }
}
