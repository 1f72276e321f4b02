//! `resilience-baseline.json`: a target's earlier scores, and the test for a significant drop below them.

use std::sync::Arc;

use anyhow::Result;
use bulwark_common::limits::{MAX_COMPARED_TRIALS, MAX_ITEMS};
use bulwark_common::source::SourceFile;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_core::stats::{GATE_ALPHA, fisher, holm};
use bulwark_manifest::criteria::Criteria;
use bulwark_runner::{
    Aims, FaultScore, Profile, Runner, Score, Scorecard, SeedSchedule, TrialSet, TrialSpec, TrialSummary,
    aims,
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

pub const PURPOSE: &str = "baseline";

/// The contents of the baseline file. It is a subset of a scorecard, so a scorecard can be read as one.
#[derive(Serialize, Deserialize)]
pub struct Baseline {
    schema: u32,
    target: String,
    seed: u64,
    resilience: Option<f64>,
    baseline: Counts,
    faults: Vec<FaultCounts>,
    /// Absent in files from Bulwark 0.1, which aimed no fault and passed any trial whose rules held.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    judged_by: Option<Criteria>,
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
pub enum ScoreChange {
    Same,
    Better,
    /// The score is lower, but by no more than chance explains.
    Noise,
    Dropped,
    Gone,
    NeverFired,
}

#[derive(Debug, Serialize)]
pub struct ComparedScore {
    /// `None` for the clean trials.
    pub fault: Option<String>,
    pub status: ScoreChange,
    pub before: Counts,
    pub now: Counts,
    /// The p-value of a drop, corrected for the number of tests.
    pub p: f64,
    /// The seed of a trial that fails now, or else of one that misses the goal.
    pub seed: Option<u64>,
    /// How many of the new trials met a gap in the backend.
    pub gaps: u64,
}

#[derive(Debug, Serialize)]
pub struct BaselineComparison {
    pub file: String,
    pub passed: bool,
    pub resilience_before: Option<f64>,
    pub resilience: Option<f64>,
    /// The status of all the faults' counts added together.
    pub overall: ScoreChange,
    /// The target's faults that the baseline lacks. They were not run.
    pub new_faults: Vec<String>,
    pub scores: Vec<ComparedScore>,
    /// The criteria that judged the baseline and have since been removed or edited.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub edits: Vec<String>,
    /// Reasons why the comparison is inconclusive.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub doubts: Vec<String>,
}

impl BaselineComparison {
    pub fn failure(&self) -> Option<String> {
        let has_dropped = self.overall.fails() || self.scores.iter().any(|score| score.status.fails());
        has_dropped.then(|| format!("The target has dropped below {}.", self.file))
    }
}

impl ComparedScore {
    /// Makes a score that has no new trials yet.
    fn new(fault: Option<&str>, status: ScoreChange, before: Counts) -> Self {
        let fault = fault.map(Into::into);
        Self { fault, status, before, now: Counts::default(), p: 1.0, seed: None, gaps: 0 }
    }
}

impl ScoreChange {
    pub fn fails(self) -> bool {
        matches!(self, Self::Dropped | Self::Gone | Self::NeverFired)
    }
}

impl Counts {
    fn of(score: &Score) -> Self {
        Self { trials: score.trials, fired: score.fired, passed: score.passed, goal_met: score.goal_met }
    }

    fn sum(all: impl Iterator<Item = Self>) -> Self {
        all.fold(Self::default(), |sum, next| Self {
            trials: sum.trials + next.trials,
            fired: sum.fired + next.fired,
            passed: sum.passed + next.passed,
            goal_met: sum.goal_met + next.goal_met,
        })
    }

    fn is_consistent(&self) -> bool {
        (1..=MAX_COMPARED_TRIALS).contains(&self.trials)
            && self.fired.max(self.passed).max(self.goal_met) <= self.trials
    }
}

/// Returns the status and the corrected p-value of each pair of counts, given as (before, now).
fn compare_counts(pairs: &[(Counts, Counts)]) -> Vec<(ScoreChange, f64)> {
    let tests = |(before, now): &(Counts, Counts)| {
        [(now.passed, before.passed), (now.goal_met, before.goal_met)]
            .map(|(now, then)| fisher(now, then, before.trials))
    };
    let corrected = holm(&pairs.iter().flat_map(tests).collect_vec());
    let status = |((before, now), p_values): (&(Counts, Counts), &[f64])| {
        let p = p_values[0].min(p_values[1]);
        let status = if p < GATE_ALPHA {
            ScoreChange::Dropped
        } else if now.fired == 0 && fisher(0, before.fired, before.trials) < GATE_ALPHA {
            ScoreChange::NeverFired
        } else if now.passed < before.passed || now.goal_met < before.goal_met {
            ScoreChange::Noise
        } else if now.passed > before.passed || now.goal_met > before.goal_met {
            ScoreChange::Better
        } else {
            ScoreChange::Same
        };
        (status, p)
    };
    pairs.iter().zip(corrected.chunks(2)).map(status).collect()
}

impl Baseline {
    pub fn of(scorecard: &Scorecard) -> Self {
        let counts =
            |fault: &FaultScore| FaultCounts { name: fault.name.clone(), counts: Counts::of(&fault.score) };
        Self {
            schema: SCHEMA,
            target: scorecard.target.clone(),
            seed: scorecard.seed,
            resilience: scorecard.resilience,
            baseline: Counts::of(&scorecard.baseline),
            faults: scorecard.faults.iter().map(counts).collect(),
            judged_by: Some(scorecard.judged_by.clone()),
        }
    }

    /// Adopts the target's current rules and faults as the criteria. Returns whether they had changed.
    /// The scores stay as they are, except that those of faults which no longer exist are dropped.
    pub fn accept_edits(&mut self, target: &Target) -> bool {
        let has_edits = !self.edits(target).is_empty();
        if has_edits {
            self.faults.retain(|fault| target.fault(&fault.name).is_ok());
            self.judged_by =
                Some(Criteria::of(target, self.faults.iter().flat_map(|fault| target.fault(&fault.name))));
        }
        has_edits
    }

    fn edits(&self, target: &Target) -> Vec<String> {
        self.judged_by.iter().flat_map(|then| then.changed_in(&Criteria::with_all_faults(target))).collect()
    }

    pub fn read(source: &Arc<SourceFile>, target: &str) -> Result<Self, InputError> {
        const UPDATE_HINT: &str = "`bulwark check --update-baseline` writes it anew";
        let with_hint =
            |error: InputError| if error.hint.is_none() { error.hint(UPDATE_HINT) } else { error };
        let read: Self = source.parse_json().map_err(with_hint)?;
        let is_possible =
            read.baseline.is_consistent() && read.faults.iter().all(|fault| fault.counts.is_consistent());
        let problem = if read.target != target {
            format!("is of the target `{}`, and not of `{target}`", read.target)
        } else if read.faults.len() > MAX_ITEMS {
            format!("has more than {MAX_ITEMS} faults")
        } else if !is_possible {
            format!("has counts that do not fit their trials, of which there are 1 to {MAX_COMPARED_TRIALS}")
        } else {
            return Ok(read);
        };
        Err(InputError::new(format!("{} {problem}", source.name)).hint(UPDATE_HINT))
    }

    pub fn seed(&self) -> u64 {
        self.seed
    }

    fn counts(&self, trial: &TrialSummary) -> Counts {
        let passed = u64::from(if self.judged_by.is_some() { trial.passed() } else { trial.rules_held });
        Counts { trials: 1, fired: trial.fired.into(), passed, goal_met: trial.goal_met.into() }
    }

    fn run_again(
        &self,
        runner: &Runner,
        spec: TrialSpec,
        aims: Option<&Aims>,
        before: Counts,
    ) -> Result<ComparedScore> {
        let schedule = SeedSchedule::at_own_rate(TrialSet::new(self.seed, before.trials), aims);
        let seeds = schedule.seeds(spec.fault_name(), 0..before.trials);
        let trials = runner.run_batch(PURPOSE, spec, &Profile::default(), &seeds)?;
        let failed = trials.iter().find(|trial| !trial.passed());
        Ok(ComparedScore {
            now: Counts::sum(trials.iter().map(|trial| self.counts(trial))),
            seed: failed.or(trials.iter().find(|trial| !trial.goal_met)).map(|trial| trial.seed),
            gaps: trials.iter().filter(|trial| trial.gap.is_some()).count() as u64,
            ..ComparedScore::new(spec.fault_name(), ScoreChange::Same, before)
        })
    }

    /// Reruns the baseline's trials and compares the counts. `file` is the baseline's name in reports.
    pub fn compare(&self, runner: &Runner, file: String) -> Result<BaselineComparison> {
        let kept = self.faults.iter().filter(|fault| runner.target.fault(&fault.name).is_ok());
        let faults: Vec<_> = kept.map(|fault| runner.load_fault(&fault.name, &[])).collect::<Result<_>>()?;
        let aimed = faults.iter().filter(|_| self.judged_by.is_some());
        let trials = TrialSet::new(self.seed, self.baseline.trials);
        let aims = aims::find(runner, &runner.original_stack, aimed, &Profile::default(), trials)?;
        let mut scores = vec![self.run_again(runner, runner.unchanged(None), None, self.baseline)?];
        let mut gone = Vec::new();
        for FaultCounts { name, counts } in &self.faults {
            match faults.iter().find(|fault| fault.name() == name) {
                None => gone.push(ComparedScore::new(Some(name), ScoreChange::Gone, *counts)),
                fault => {
                    scores.push(self.run_again(runner, runner.unchanged(fault), aims.get(name), *counts)?)
                }
            }
        }
        let faulted = || scores[1..].iter();
        let together =
            (Counts::sum(faulted().map(|score| score.before)), Counts::sum(faulted().map(|score| score.now)));
        let fired = Counts::sum(faulted().map(|score| score.now).filter(|now| now.fired > 0));
        let pairs = scores.iter().map(|score| (score.before, score.now)).chain([together]).collect_vec();
        let judged = compare_counts(&pairs);
        scores.iter_mut().zip(&judged).for_each(|(score, judged)| (score.status, score.p) = *judged);
        // Clean trials affect every user, so test them alone too: the correction must not hide their drop.
        if let [(ScoreChange::Dropped, p)] = compare_counts(&pairs[..1])[..] {
            (scores[0].status, scores[0].p) = (ScoreChange::Dropped, p);
        }
        scores.extend(gone);
        let (overall, _) = judged[judged.len() - 1];
        let names = runner.definitions().map(|fault| fault.name.clone());
        let gaps: u64 = scores.iter().map(|score| score.gaps).sum();
        let mut doubts = Vec::new();
        if gaps > 0 {
            doubts.push(format!(
                "{gaps} of the baseline's trials meet a gap in the backend; `bulwark chaos` names it."
            ));
        } else if fired.trials == 0 {
            doubts.push("No fault of the baseline fired, so nothing was compared.".into());
        }
        let mut compared = BaselineComparison {
            file,
            passed: false,
            edits: self.edits(&runner.target),
            doubts,
            resilience_before: self.resilience,
            resilience: (fired.trials > 0).then(|| fired.passed as f64 / fired.trials as f64),
            overall,
            new_faults: names.filter(|name| self.faults.iter().all(|fault| fault.name != *name)).collect(),
            scores,
        };
        compared.passed =
            compared.failure().is_none() && compared.edits.is_empty() && compared.doubts.is_empty();
        Ok(compared)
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
        let status = |now| compare_counts(&[(counts(100, 190, 180), now)])[0].0;
        assert_eq!(status(counts(100, 190, 180)), ScoreChange::Same);
        assert_eq!(status(counts(100, 200, 180)), ScoreChange::Better);
        assert_eq!(status(counts(100, 183, 180)), ScoreChange::Noise);
        assert_eq!(status(counts(100, 170, 180)), ScoreChange::Dropped);
        assert_eq!(status(counts(100, 200, 150)), ScoreChange::Dropped);
        assert_eq!(status(counts(0, 200, 200)), ScoreChange::NeverFired);
    }

    #[test]
    fn more_faults_take_a_larger_drop() {
        let (drop, same) =
            ((counts(1, 200, 200), counts(1, 193, 200)), (counts(1, 200, 200), counts(1, 200, 200)));
        assert_eq!(compare_counts(&[drop])[0].0, ScoreChange::Dropped);
        assert_eq!(compare_counts(&[drop, same, same])[0].0, ScoreChange::Noise);
    }
}
