//! Judges several proposals on the same seeds. Of those that pass, the cheapest wins.

use std::collections::BTreeSet;

use anyhow::Result;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_common::seed::Digest;
use bulwark_common::{InputError, seed};
use bulwark_runner::workspace::read_edited;
use bulwark_runner::{LoadedFault, LoadedStack, Proposal};
use itertools::Itertools;

use super::evaluation::ProposalEvaluation;
use super::judgement::{Judge, JudgeRequest, Judgement, KnownHarm};
use crate::blue::Submission;

/// Overheads are rounded to this step, so that size decides between proposals that differ only by noise.
const OVERHEAD_STEP: f64 = 0.01;
const NATIVE_OVERHEAD_STEP: f64 = 0.1;

impl Judge<'_> {
    /// Judges one proposal. Its seeds derive from the summed digests of all the stacks that compete.
    fn judge(&self, combined_digest: Digest, request: JudgeRequest) -> Result<Judgement> {
        let JudgeRequest { number, current, proposal, .. } = request;
        let seed = seed::derive(self.seed, &format!("attempt {combined_digest}"), number);
        let stack = match self.runner.load_stack_reusing(current, current.config.with(proposal)) {
            Ok(stack) => stack,
            Err(error) => return Ok(Judgement::refused(error.downcast::<InputError>()?)),
        };
        match ProposalEvaluation::new(self, request, &stack, seed).evaluate() {
            Ok((holds, judgement)) => Ok(Judgement { accepted: holds.then(|| stack.clone()), ..judgement }),
            // The target ran before the patch, so blame the patch for an error such as a failed start.
            Err(error) if proposal.has_model_code && !self.runner.has_hit_model_cap() => {
                Ok(Judgement::refused(format_args!("it does not run: {error:#}")))
            }
            Err(error) => Err(error),
        }
    }

    /// Measures a proposal: the bytes of its configuration, and of the lines that it adds or removes.
    fn size_bytes(&self, current: &LoadedStack, proposal: &Proposal) -> usize {
        let changed = |(path, new): (&String, &String)| {
            let old = read_edited(&self.runner.target, &current.config.edits, path, MAX_TEXT_FILE_BYTES)
                .unwrap_or_default();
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
        known_harms: &[KnownHarm],
    ) -> Result<Vec<Judgement>> {
        let mut combined_digest = Digest::default();
        for proposal in entries.iter().flat_map(|entry| &entry.proposal) {
            combined_digest += current.config.with(proposal).digest();
        }
        let judge_entry = |entry: &Submission| match &entry.proposal {
            Ok(proposal) => {
                self.judge(combined_digest, JudgeRequest { number, fault, current, proposal, known_harms })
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
        let costs = entries.iter().zip(&judgements).enumerate().filter_map(cost).sorted().collect_vec();
        let in_words = |(steps, bytes, _): (u64, usize, usize)| {
            format!("{:.0}% of overhead and {bytes} bytes", steps as f64 * step * 100.0)
        };
        for &loser in costs.iter().skip(1) {
            let (winner, judgement) = (&entries[costs[0].2].fixer, &mut judgements[loser.2]);
            (judgement.accepted, judgement.lost_on_cost) = (None, true);
            let (ours, theirs) = (in_words(loser), in_words(costs[0]));
            judgement.reasons =
                vec![format!("It passes, at {ours}. That of {winner} does too, at {theirs}.")];
        }
        Ok(judgements)
    }
}
