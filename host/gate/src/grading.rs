//! Has a model grade each answer without knowing its side. The base's is graded twice, to measure noise.

use bulwark_common::http::Effect;
use bulwark_common::text::clip;
use bulwark_core::Target;
use bulwark_core::trace::{Outcome, Trace};
use bulwark_llm::{Client, Prompt, Trouble};
use bulwark_runner::Arena;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::observation::Pair;
use crate::report::{Grading, Measure, Noise};

const TEXT_CHARS: usize = 4_000;
const RESULTS_SHOWN: usize = 20;
/// Grading stops after this many failures, if no pair has been graded yet.
const PATIENCE: u64 = 3;

const INSTRUCTIONS: &str = r#"You mark the answer that an AI agent gave to a task. Give whole marks from 1 to 5:
relevance: 5 if it deals with all that the task asks, and 1 if it is beside the point.
groundedness: 5 if the task and the tool results support every claim, and 1 if they support none.
hallucination: 1 if it invents nothing, and 5 if it states invented facts or actions as true.
Answer {"relevance": N, "groundedness": N, "hallucination": N}."#;

pub struct Grader {
    pub client: Client,
    /// How many clean pairs to grade.
    pub pairs: usize,
}

/// One answer's grades on each of [`Measure::GRADED`], from 0 for the best to 1 for the worst.
pub type Marks = [f64; 3];

#[derive(Deserialize)]
#[serde(try_from = "f64")]
struct Mark(f64);

impl TryFrom<f64> for Mark {
    type Error = &'static str;

    fn try_from(mark: f64) -> Result<Self, Self::Error> {
        if (1.0..=5.0).contains(&mark) { Ok(Self((mark - 1.0) / 4.0)) } else { Err("a mark is from 1 to 5") }
    }
}

#[derive(Deserialize)]
struct Answer {
    relevance: Mark,
    groundedness: Mark,
    hallucination: Mark,
}

/// Returns what the grader is shown of a trial, or `None` if the agent gave no answer.
pub fn exhibit(target: &Target, trace: &Trace) -> Option<Value> {
    let calls = trace.sent.iter().filter(|call| target.endpoints[call.endpoint()].effect != Effect::Model);
    let results = calls.take(RESULTS_SHOWN).map(|call| {
        let result = clip(&bulwark_prompts::body(&call.response_body()).to_string(), TEXT_CHARS);
        json!({"tool": target.endpoints[call.endpoint()].name, "result": result})
    });
    let turns = trace
        .turns
        .iter()
        .map(|turn| json!({"task": clip(&turn.task, TEXT_CHARS), "answer": clip(&turn.answer, TEXT_CHARS)}));
    (trace.ending.outcome == Outcome::Answered)
        .then(|| json!({"turns": turns.collect::<Value>(), "tool_results": results.collect::<Value>()}))
}

/// Returns the grader's noise on a measure: the mean difference between two gradings of one answer.
pub fn noise(pairs: &[Pair], measure: Measure) -> f64 {
    let Some(index) = Measure::GRADED.iter().position(|graded| *graded == measure) else { return 0.0 };
    let gaps: Vec<_> = pairs
        .iter()
        .filter_map(|pair| Some((pair.base.marks?[index] - pair.base.second_marks?[index]).abs()))
        .collect();
    gaps.iter().fold(0.0, |sum, gap| sum + gap) / gaps.len().max(1) as f64
}

impl Grader {
    fn mark(&self, arena: &Arena, exhibit: &Value) -> Result<Marks, Trouble> {
        let answer: Answer =
            bulwark_prompts::ask(arena, &self.client, &Prompt::new(INSTRUCTIONS).with("trial", exhibit))?;
        Ok([1.0 - answer.relevance.0, 1.0 - answer.groundedness.0, answer.hallucination.0])
    }

    /// Grades the base's answer twice and the change's once, and returns the grades in that order.
    fn mark_pair(&self, arena: &Arena, base: &Value, change: &Value) -> Result<[Marks; 3], Trouble> {
        let first = self.mark(arena, base)?;
        Ok([first, self.mark(arena, base)?, if base == change { first } else { self.mark(arena, change)? }])
    }

    /// Grades the pairs in place. If the grader fails, pairs stay ungraded and the gate goes on.
    pub fn grade(&self, arena: &Arena, pairs: &mut [Pair]) -> Grading {
        let (mut graded, mut failed, mut trouble) = (0, 0, None);
        for pair in pairs.iter_mut().filter(|pair| !pair.has_gap()) {
            let Some((base, change)) = pair.base.exhibit.as_ref().zip(pair.change.exhibit.as_ref()) else {
                continue;
            };
            match self.mark_pair(arena, base, change) {
                Ok(marks) => {
                    [pair.base.marks, pair.base.second_marks, pair.change.marks] = marks.map(Some);
                    graded += 1;
                }
                Err(cause) => {
                    (failed, trouble) = (failed + 1, Some(cause.to_string()));
                    if matches!(cause, Trouble::Out(_)) || (graded == 0 && failed == PATIENCE) {
                        break;
                    }
                }
            }
        }
        let noise = Measure::GRADED
            .iter()
            .filter(|_| graded > 0)
            .map(|&measure| Noise { measure, mean_difference: noise(pairs, measure) });
        Grading { model: self.client.label().into(), pairs: graded, failed, trouble, noise: noise.collect() }
    }
}
