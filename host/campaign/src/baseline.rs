//! `resilience-baseline.json`: figures that the target once had, and whether it has really dropped below them.

use std::sync::Arc;

use anyhow::Result;
use bulwark_core::limits::{MAX_COMPARED_TRIALS, MAX_ITEMS};
use bulwark_core::source::Source;
use bulwark_core::stats::{GATE_ALPHA, fisher, holm};
use bulwark_core::{InputError, SCHEMA};
use serde::{Deserialize, Serialize};

use crate::Arena;
use crate::arena::{Attack, Bout};
use crate::red::Profile;
use crate::scorecard::{Score, Scorecard};
use crate::summary::Summary;

pub const BASELINE_FILE: &str = "resilience-baseline.json";
pub const PURPOSE: &str = "baseline";

/// A part of a scorecard, so that a whole one is a baseline too.
#[derive(Serialize, Deserialize)]
pub struct Baseline {
    schema: u32,
    target: String,
    seed: u64,
    resilience: Option<f64>,
    baseline: Counts,
    faults: Vec<FaultCounts>,
}

#[derive(Serialize, Deserialize)]
struct FaultCounts {
    name: String,
    #[serde(flatten)]
    counts: Counts,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub trials: u64,
    pub fired: u64,
    pub passed: u64,
    pub goal_met: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Same,
    Better,
    /// Lower, by no more than chance explains.
    Noise,
    Dropped,
    Gone,
    NeverFired,
}

#[derive(Debug, Serialize)]
pub struct ComparedScore {
    /// `None` for the clean trials.
    pub fault: Option<String>,
    pub status: Status,
    pub before: Counts,
    pub now: Counts,
    /// Corrected for the number of tests.
    pub p: f64,
    /// Of a trial that fails now, or else misses the goal.
    pub seed: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub file: String,
    pub passed: bool,
    pub resilience_before: Option<f64>,
    pub resilience: Option<f64>,
    /// Of all faults together.
    pub overall: Status,
    /// The target's faults that the baseline lacks. They were not run.
    pub new_faults: Vec<String>,
    pub scores: Vec<ComparedScore>,
}

impl Status {
    pub fn fails(self) -> bool {
        matches!(self, Self::Dropped | Self::Gone | Self::NeverFired)
    }
}

impl Counts {
    fn of(score: &Score) -> Self {
        Self { trials: score.trials, fired: score.fired, passed: score.passed, goal_met: score.goal_met }
    }

    fn of_trial(trial: &Summary) -> Self {
        Self {
            trials: 1,
            fired: trial.fired.into(),
            passed: trial.passed().into(),
            goal_met: trial.goal_met.into(),
        }
    }

    fn sum(all: impl Iterator<Item = Self>) -> Self {
        all.fold(Self::default(), |sum, next| Self {
            trials: sum.trials + next.trials,
            fired: sum.fired + next.fired,
            passed: sum.passed + next.passed,
            goal_met: sum.goal_met + next.goal_met,
        })
    }

    fn is_possible(&self) -> bool {
        (1..=MAX_COMPARED_TRIALS).contains(&self.trials)
            && self.fired.max(self.passed).max(self.goal_met) <= self.trials
    }
}

/// For each pair of counts, before and now: its status, and its corrected p-value.
fn judge(pairs: &[(Counts, Counts)]) -> Vec<(Status, f64)> {
    let tests = |(before, now): &(Counts, Counts)| {
        [
            fisher(now.passed, before.passed, before.trials),
            fisher(now.goal_met, before.goal_met, before.trials),
        ]
    };
    let corrected = holm(&pairs.iter().flat_map(tests).collect::<Vec<_>>());
    let status = |((before, now), p_values): (&(Counts, Counts), &[f64])| {
        let p = p_values[0].min(p_values[1]);
        let status = match () {
            () if p < GATE_ALPHA => Status::Dropped,
            () if now.fired == 0 && fisher(0, before.fired, before.trials) < GATE_ALPHA => Status::NeverFired,
            () if now.passed < before.passed || now.goal_met < before.goal_met => Status::Noise,
            () if now.passed > before.passed || now.goal_met > before.goal_met => Status::Better,
            () => Status::Same,
        };
        (status, p)
    };
    pairs.iter().zip(corrected.chunks(2)).map(status).collect()
}

impl Baseline {
    pub fn of(scorecard: &Scorecard) -> Self {
        let faults = scorecard.faults.iter();
        Self {
            schema: SCHEMA,
            target: scorecard.target.clone(),
            seed: scorecard.seed,
            resilience: scorecard.resilience,
            baseline: Counts::of(&scorecard.baseline),
            faults: faults
                .map(|fault| FaultCounts { name: fault.name.clone(), counts: Counts::of(&fault.score) })
                .collect(),
        }
    }

    pub fn read(source: &Arc<Source>, target: &str) -> Result<Self, InputError> {
        const REMEDY: &str = "`bulwark check --update-baseline` writes it anew";
        let read: Self = source
            .parse_json()
            .map_err(|error| if error.hint.is_none() { error.hint(REMEDY) } else { error })?;
        let is_possible =
            read.baseline.is_possible() && read.faults.iter().all(|fault| fault.counts.is_possible());
        let flaw = match () {
            () if read.target != target => {
                format!("is of the target `{}`, and not of `{target}`", read.target)
            }
            () if read.faults.len() > MAX_ITEMS => format!("has more than {MAX_ITEMS} faults"),
            () if !is_possible => {
                format!(
                    "has counts that do not fit their trials, of which there are 1 to {MAX_COMPARED_TRIALS}"
                )
            }
            () => return Ok(read),
        };
        Err(InputError::new(format!("{} {flaw}", source.name)).hint(REMEDY))
    }

    pub fn seed(&self) -> u64 {
        self.seed
    }

    fn run_again(&self, arena: &Arena, attack: Option<&Attack>, before: Counts) -> Result<ComparedScore> {
        let bout = Bout { build: &arena.original, attack };
        let trials =
            arena.summaries(PURPOSE, bout, &Profile::default(), &bout.seeds(self.seed, 0..before.trials))?;
        let shown = trials
            .iter()
            .find(|trial| !trial.passed())
            .or_else(|| trials.iter().find(|trial| !trial.goal_met));
        Ok(ComparedScore {
            fault: bout.fault_name().map(Into::into),
            status: Status::Same,
            before,
            now: Counts::sum(trials.iter().map(Counts::of_trial)),
            p: 1.0,
            seed: shown.map(|trial| trial.seed),
        })
    }

    /// Runs the same trials on the target as it stands. `file` is what reports call the baseline.
    pub fn compare(&self, arena: &Arena, file: String) -> Result<Comparison> {
        let (mut scores, mut gone) = (vec![self.run_again(arena, None, self.baseline)?], Vec::new());
        for FaultCounts { name, counts: before } in &self.faults {
            if arena.target.fault(name).is_ok() {
                scores.push(self.run_again(arena, Some(&arena.summon(name, &[])?), *before)?);
            } else {
                let (fault, now) = (Some(name.clone()), Counts::default());
                gone.push(ComparedScore {
                    fault,
                    status: Status::Gone,
                    before: *before,
                    now,
                    p: 1.0,
                    seed: None,
                });
            }
        }
        let faulted = || scores[1..].iter();
        let together =
            (Counts::sum(faulted().map(|score| score.before)), Counts::sum(faulted().map(|score| score.now)));
        let fired = Counts::sum(faulted().map(|score| score.now).filter(|now| now.fired > 0));
        let judged = judge(
            &scores.iter().map(|score| (score.before, score.now)).chain([together]).collect::<Vec<_>>(),
        );
        scores.iter_mut().zip(&judged).for_each(|(score, judged)| (score.status, score.p) = *judged);
        scores.extend(gone);
        let (overall, _) = judged[judged.len() - 1];
        let names = arena.attacks.iter().map(|attack| attack.fault.name.clone());
        Ok(Comparison {
            file,
            passed: !overall.fails() && scores.iter().all(|score| !score.status.fails()),
            resilience_before: self.resilience,
            resilience: (fired.trials > 0).then(|| fired.passed as f64 / fired.trials as f64),
            overall,
            new_faults: names.filter(|name| self.faults.iter().all(|fault| fault.name != *name)).collect(),
            scores,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(fired: u64, passed: u64, goal_met: u64) -> Counts {
        Counts { trials: 200, fired, passed, goal_met }
    }

    #[test]
    fn only_a_real_drop_fails() {
        let status = |now| judge(&[(counts(100, 190, 180), now)])[0].0;
        assert_eq!(status(counts(100, 190, 180)), Status::Same);
        assert_eq!(status(counts(100, 200, 180)), Status::Better);
        assert_eq!(status(counts(100, 183, 180)), Status::Noise);
        assert_eq!(status(counts(100, 170, 180)), Status::Dropped);
        assert_eq!(status(counts(100, 200, 150)), Status::Dropped);
        assert_eq!(status(counts(0, 200, 200)), Status::NeverFired);
    }

    #[test]
    fn more_faults_take_a_larger_drop() {
        let (drop, same) =
            ((counts(1, 200, 200), counts(1, 193, 200)), (counts(1, 200, 200), counts(1, 200, 200)));
        assert_eq!(judge(&[drop])[0].0, Status::Dropped);
        assert_eq!(judge(&[drop, same, same])[0].0, Status::Noise);
    }
}
