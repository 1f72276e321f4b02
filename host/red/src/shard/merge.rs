//! Reads shards' outputs, and refuses any set of them that is not one whole run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bulwark_common::InputError;
use bulwark_common::limits::MAX_TRIALS;
use bulwark_common::source::SourceFile;
use bulwark_runner::{Scorecard, Tally};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;
use serde_json::error::Category;

use super::identity::RunIdentity;
use super::output::{Invocation, Shard, VERSION, slice_scorecard};
use crate::attack::conclude;
use crate::slice::Slice;

const MISSING_LISTED: usize = 10;
const INPUT_HINT: &str = "`merge` takes what `bulwark chaos --shard I/N --json` prints on stdout";
const RUN_AGAIN_HINT: &str = "run its shard again";
const SAME_RUN_HINT: &str =
    "give every shard the same target, flags and Bulwark, and change only the I of `--shard I/N`";

pub struct MergedShards {
    pub scorecard: Scorecard,
    pub run: RunIdentity,
    /// The flags of the first shard.
    pub invocation: Invocation,
}

/// Whether `b` contains all of `a`. In JSON `1.0` equals `1`, and a CI job may add fields of its own.
fn is_subset(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_subset(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.iter().all(|(key, a)| b.get(key).is_some_and(|b| is_subset(a, b)))
        }
        _ => a == b,
    }
}

impl Shard {
    fn read(file: &Arc<SourceFile>) -> Result<Self, InputError> {
        let refuse = |what: &str| InputError::new(format!("{} {what}", file.name));
        let mut scorecard: Value = serde_json::from_str(&file.text).map_err(|error| match error.classify() {
            _ if file.text.trim().is_empty() => {
                refuse("is empty").hint("if it is a shard's, run that shard again; if it is for this merge's output, put it elsewhere")
            }
            Category::Eof => refuse("is cut short").hint(RUN_AGAIN_HINT),
            _ => refuse(&format!("is not JSON: {error}")).hint(format!(
                "{INPUT_HINT}, without its stderr; a shard also keeps that as scorecard.json in its run's folder"
            )),
        })?;
        let Some(shard) = scorecard.as_object_mut().and_then(|fields| fields.remove("shard")) else {
            let what = match scorecard.get("baseline") {
                Some(_) => "is the scorecard of a whole run, not of a shard",
                None => "is not a shard's output",
            };
            return Err(refuse(what).hint(INPUT_HINT));
        };
        if let Some(version) = shard["version"].as_u64().filter(|version| *version != u64::from(VERSION)) {
            let what = format!("is a shard of version {version}, and this Bulwark merges version {VERSION}");
            return Err(refuse(&what).hint("merge with the Bulwark that ran the shards"));
        }
        let shard = Self::deserialize(shard)
            .map_err(|error| refuse(&format!("is damaged: {error}")).hint(RUN_AGAIN_HINT))?;
        if !shard.is_consistent_with(&scorecard) {
            return Err(refuse("was changed after its shard wrote it").hint(RUN_AGAIN_HINT));
        }
        Ok(shard)
    }

    fn is_consistent_with(&self, scorecard: &Value) -> bool {
        let (run, tally) = (&self.run, &self.tally);
        if !self.slice().is_valid() || !(1..=MAX_TRIALS).contains(&run.trials) {
            return false;
        }
        let is_slice_of = |tally: &Tally, row_trials: u64| {
            (run.trials..=MAX_TRIALS).contains(&row_trials) && {
                let numbers = self.slice().numbers(row_trials);
                tally.is_consistent(numbers.end - numbers.start)
            }
        };
        (&tally.target, tally.seed) == (&run.target, run.seed)
            && tally.faults.iter().map(|fault| &fault.name).eq(run.fault_names())
            && is_slice_of(&tally.baseline, run.trials)
            && tally.faults.iter().all(|fault| is_slice_of(&fault.tally, fault.row_trials))
            && serde_json::to_value(slice_scorecard(tally)).is_ok_and(|made| is_subset(&made, scorecard))
    }

    fn difference(&self, other: &Self) -> Option<String> {
        let counts = (self.count != other.count)
            .then(|| format!("the number of shards: {} against {}", self.count, other.count));
        let mut rows = self.tally.faults.iter().zip(&other.tally.faults);
        let row = rows
            .find(|(ours, theirs)| (ours.row_trials, &ours.planned) != (theirs.row_trials, &theirs.planned));
        let calls = row.map(|(fault, _)| format!("the calls that `{}` can strike", fault.name));
        counts.or_else(|| self.run.difference(&other.run)).or(calls)
    }
}

/// Merges shards, given in any order. Each file's text is dropped once it is read.
pub fn merge(
    files: impl Iterator<Item = Result<Arc<SourceFile>, InputError>>,
) -> Result<MergedShards, InputError> {
    let mut shards = BTreeMap::<u64, (String, Shard)>::new();
    for file in files {
        let file = file?;
        let (name, shard) = (file.name.clone(), Shard::read(&file)?);
        if let Some((other, known)) = shards.values().next()
            && let Some(what) = known.difference(&shard)
        {
            let message = format!("{other} and {name} are not of one run, and differ in {what}");
            return Err(InputError::new(message).hint(SAME_RUN_HINT));
        }
        if let Some((other, _)) = shards.get(&shard.index) {
            let slice = shard.slice();
            return Err(InputError::new(format!("shard {slice} is repeated, in {other} and {name}")));
        }
        shards.insert(shard.index, (name, shard));
    }
    let indexes: BTreeSet<_> = shards.keys().copied().collect();
    let mut shards = shards.into_values().map(|(_, shard)| shard);
    let Some(Shard { count, invocation, run, mut tally, mut evidence, .. }) = shards.next() else {
        return Err(InputError::new("there is no shard to merge"));
    };
    let missing = (1..=count).filter(|index| !indexes.contains(index)).map(|index| Slice { index, count });
    check_none_missing(&missing.collect_vec())?;
    for later in shards {
        tally.merge(later.tally);
        evidence.merge(later.evidence);
    }
    Ok(MergedShards { scorecard: conclude(&tally, &evidence)?, run, invocation })
}

fn check_none_missing(missing: &[Slice]) -> Result<(), InputError> {
    let listed = missing.iter().take(MISSING_LISTED).join(", ");
    let message = match missing.len() {
        0 => return Ok(()),
        1 => format!("shard {listed} is missing"),
        2..=MISSING_LISTED => format!("shards {listed} are missing"),
        all => format!("shards {listed} and {} more are missing", all - MISSING_LISTED),
    };
    Err(InputError::new(message).hint("run only what is missing, and merge again"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_shards_are_named() {
        let check =
            |last| check_none_missing(&(1..=last).map(|index| Slice { index, count: 12 }).collect_vec());
        assert!(check(0).is_ok());
        assert_eq!(check(1).unwrap_err().message, "shard 1/12 is missing");
        assert_eq!(check(2).unwrap_err().message, "shards 1/12, 2/12 are missing");
        assert!(check(12).unwrap_err().message.ends_with("10/12 and 2 more are missing"));
    }
}
