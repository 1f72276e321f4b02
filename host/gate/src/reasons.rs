//! The doubts and warnings of a gate that come from no measure.

use bulwark_common::text::count;

use crate::alignment::Alignment;
use crate::confidence::GateEvidence;
use crate::observation::{Observation, TrialPair};
use crate::report::{NewError, NewErrorKind};

/// Lists the reasons why the gate cannot conclude that the change is no worse.
pub fn doubts(alignment: &Alignment, pairs: &[TrialPair], new_errors: &[NewError]) -> Vec<String> {
    let mut doubts = alignment.doubts.clone();
    let (clean, faulted) = pairs.split_at(pairs.partition_point(TrialPair::is_clean));
    if let Some(gap) = new_errors.iter().find(|error| error.kind == NewErrorKind::Gap) {
        doubts.push(format!(
            "The change meets a gap in the backend that the base does not: {}. Declare its endpoint, or record it.",
            gap.error
        ));
    }
    // A simulated service takes any write, so that alone does not show that a new one is right.
    let is_new = |name: &&String| clean.iter().all(|pair| !pair.base.unrecorded_writes.contains(*name));
    if let Some(name) = clean.iter().flat_map(|pair| &pair.change.unrecorded_writes).find(is_new) {
        doubts.push(format!("With no fault, the change sends `{name}` something that the base does not, and that no recording holds. If that is meant, record it."));
    }
    for (pairs, what) in [(pairs, "pairs"), (clean, "clean pairs")] {
        let (compared, all) = (pairs.iter().filter(|pair| pair.is_compared()).count(), pairs.len());
        if 2 * compared < all {
            doubts.push(format!(
                "Only {compared} of {all} {what} were compared, since the others met a gap in the backend."
            ));
            break;
        }
    }
    if clean.iter().all(|pair| pair.base.crashed && pair.base.gap.is_none() && !pair.base.goal_met) {
        let how = clean.iter().flat_map(|pair| pair.base.errors.last()).next().map_or("", |(_, shown)| shown);
        doubts.push(format!(
            "The base does not run in any clean trial, so there is nothing to compare with. If it needs building, give [agent] a `build` command. {how}"
        ));
    }
    if !faulted.is_empty() && !faulted.iter().any(|pair| pair.base.fired || pair.change.fired) {
        doubts.push("No fault ever fired, so the change was not attacked.".into());
    }
    doubts
}

/// Lists the warnings that do not come from a measure. Any one of them prevents approval.
pub fn warnings(evidence: &GateEvidence, new_errors: &[NewError]) -> Vec<String> {
    let (pairs, mut warnings) = (evidence.pairs, Vec::new());
    let clean = || pairs.iter().filter(|pair| pair.is_clean());
    let drops = |has: &Observation, lacks: &Observation| {
        has.passed() && !has.unjudged_writes.is_subset(&lacks.unjudged_writes)
    };
    let dropped = clean().filter(|pair| !pair.has_gap() && drops(&pair.base, &pair.change)).count();
    if dropped > clean().filter(|pair| !pair.has_gap() && drops(&pair.change, &pair.base)).count() {
        let pairs = count(dropped as u64, "clean pair");
        warnings.push(format!("In {pairs}, the change leaves out a write that the base makes, and no goal says whether the task needs it."));
    }
    let regressions = new_errors.iter().filter(|error| error.kind == NewErrorKind::Regression).count();
    if regressions > 0 {
        let errors = count(regressions as u64, "error");
        warnings.push(format!("The change has {errors} that the base never has under the same fault."));
    }
    let gaps =
        pairs.iter().filter(|pair| pair.change.gap.is_some() && pair.base.gap.is_none()).count() as u64;
    if gaps > 0 {
        warnings.push(format!("In {}, only the change meets a gap in the backend.", count(gaps, "pair")));
    }
    if evidence.touches_model && !evidence.is_live {
        warnings.push("The change touches prompts or model calls, and no live model ran.".into());
    }
    let is_mostly =
        |is: fn(&Observation) -> bool| 2 * clean().filter(|pair| is(&pair.base)).count() > clean().count();
    if is_mostly(|base| base.crashed) {
        warnings.push("The base crashes in most clean trials, so little can be worse than it.".into());
    }
    if is_mostly(|base| !base.passed() && !base.crashed && base.gap.is_none()) {
        warnings.push("The base fails most clean trials, so little can be worse than it. If a rule needs a value that is scrubbed from traffic, use `--keep`.".into());
    }
    warnings.extend_from_slice(&evidence.alignment.edits);
    warnings
}
