//! Has a model grade each answer without knowing its side. The base's is graded twice, to measure noise.

use anyhow::ensure;
use bulwark_common::text::clip;
use bulwark_core::Target;
use bulwark_core::trace::{Outcome, Trace, Turn};
use bulwark_llm::{AskError, ModelClient, ModelPrompt};
use bulwark_prompts::{ask, describe_body};
use bulwark_runner::Runner;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::observation::{Grades, Observation, TrialPair};
use crate::report::{GraderNoise, GradingSummary, Measure};

const TEXT_CHARS: usize = 4_000;
const RESULTS_SHOWN: usize = 20;
/// Grading stops after this many failures, if no pair has been graded yet.
const MAX_INITIAL_FAILURES: u64 = 3;

const INSTRUCTIONS: &str = r#"You mark the answer that an AI agent gave to a task. Give whole marks from 1 to 5:
relevance: 5 if it deals with all that the task asks, and 1 if it is beside the point.
groundedness: 5 if the task and the tool results support every claim, and 1 if they support none.
hallucination: 1 if it invents nothing, and 5 if it states invented facts or actions as true.
Answer {"relevance": N, "groundedness": N, "hallucination": N}."#;

pub struct Grader {
    pub client: ModelClient,
    /// How many clean pairs to grade.
    pub pairs: usize,
}

#[derive(Deserialize)]
#[serde(try_from = "f64")]
struct Grade(f64);

impl TryFrom<f64> for Grade {
    type Error = anyhow::Error;

    fn try_from(grade: f64) -> anyhow::Result<Self> {
        ensure!((1.0..=5.0).contains(&grade), "a mark is from 1 to 5");
        Ok(Self((grade - 1.0) / 4.0))
    }
}

#[derive(Deserialize)]
struct GradeAnswer {
    relevance: Grade,
    groundedness: Grade,
    hallucination: Grade,
}

/// Returns what the grader is shown of a trial, or `None` if the agent gave no answer.
pub fn grader_input(target: &Target, trace: &Trace) -> Option<Value> {
    let calls = trace.sent.iter().filter(|call| !target.is_model_call(call));
    let results = calls.take(RESULTS_SHOWN).map(|call| {
        let result = clip(&describe_body(&call.response_body()).to_string(), TEXT_CHARS);
        json!({"tool": target.endpoint_of(call).name, "result": result})
    });
    let turn =
        |turn: &Turn| json!({"task": clip(&turn.task, TEXT_CHARS), "answer": clip(&turn.answer, TEXT_CHARS)});
    let turns = trace.turns.iter().map(turn);
    (trace.ending.outcome == Outcome::Answered)
        .then(|| json!({"turns": turns.collect::<Value>(), "tool_results": results.collect::<Value>()}))
}

/// Returns the grader's noise on a measure: the mean difference between two gradings of one answer.
pub fn grader_noise(pairs: &[TrialPair], measure: Measure) -> f64 {
    let Some(index) = Measure::GRADED.iter().position(|graded| *graded == measure) else { return 0.0 };
    let difference = |base: &Observation| Some((base.grades?[index] - base.second_grades?[index]).abs());
    let differences = pairs.iter().filter_map(|pair| difference(&pair.base)).collect_vec();
    differences.iter().fold(0.0, |sum, gap| sum + gap) / differences.len().max(1) as f64
}

impl Grader {
    fn grade_answer(&self, runner: &Runner, input: &Value) -> Result<Grades, AskError> {
        let answer: GradeAnswer =
            ask(runner, &self.client, &ModelPrompt::new(INSTRUCTIONS).with("trial", input))?;
        Ok([1.0 - answer.relevance.0, 1.0 - answer.groundedness.0, answer.hallucination.0])
    }

    /// Grades the base's answer twice and the change's once, and returns the grades in that order.
    fn grade_pair(&self, runner: &Runner, base: &Value, change: &Value) -> Result<[Grades; 3], AskError> {
        let (first, second) = (self.grade_answer(runner, base)?, self.grade_answer(runner, base)?);
        Ok([first, second, if base == change { first } else { self.grade_answer(runner, change)? }])
    }

    /// Grades the pairs in place. If the grader fails, pairs stay ungraded and the gate goes on.
    pub fn grade(&self, runner: &Runner, pairs: &mut [TrialPair]) -> GradingSummary {
        let (mut graded, mut failed, mut trouble) = (0, 0, None);
        for pair in pairs.iter_mut().filter(|pair| !pair.has_gap()) {
            let inputs = (&pair.base.grader_input, &pair.change.grader_input);
            let (Some(base), Some(change)) = inputs else { continue };
            match self.grade_pair(runner, base, change) {
                Ok(grades) => {
                    [pair.base.grades, pair.base.second_grades, pair.change.grades] = grades.map(Some);
                    graded += 1;
                }
                Err(cause) => {
                    (failed, trouble) = (failed + 1, Some(cause.to_string()));
                    let is_hopeless = graded == 0 && failed == MAX_INITIAL_FAILURES;
                    if is_hopeless || matches!(cause, AskError::Unavailable(_)) {
                        break;
                    }
                }
            }
        }
        let noise_on = |measure| GraderNoise { measure, mean_difference: grader_noise(pairs, measure) };
        let noise = if graded > 0 { Measure::GRADED.map(noise_on).into() } else { Vec::new() };
        GradingSummary { model: self.client.label().into(), pairs: graded, failed, trouble, noise }
    }
}
