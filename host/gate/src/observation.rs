//! What the gate keeps of one side's trial.

use std::collections::BTreeSet;

use bulwark_common::http::Effect;
use bulwark_common::json::to_text;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::aim::Aim;
use bulwark_core::trace::{Call, Outcome, Trace};
use bulwark_protocols::model::reported_or_estimated;
use bulwark_rules::verdict::{GoalResult, NO_SILENT_FAILURE, Verdict};
use bulwark_runner::{first_strike, leaves};
use serde_json::Value;

use crate::report::{Measure, PairId};

/// One answer's grades on each of [`Measure::GRADED`], from 0 for the best to 1 for the worst.
pub type Grades = [f64; 3];

#[derive(Default)]
pub struct Observation {
    pub gap: Option<String>,
    /// The trial broke a rule that both sides have, was cut off, or was a silent failure.
    pub failed: bool,
    /// The indexes of the common rules that it broke.
    pub broken_rules: Vec<usize>,
    /// The agent missed the goal, but answered as it does when it succeeds.
    pub failed_silently: bool,
    pub task: Option<usize>,
    /// The endpoints at which a write took effect, if the task has no goal to judge them by.
    pub unjudged_writes: BTreeSet<String>,
    /// The endpoints at which a write took effect that no recording holds exactly.
    pub unrecorded_writes: BTreeSet<String>,
    pub strike: Option<Aim>,
    /// The trial's errors, each as a key for grouping and a message for the report.
    pub errors: Vec<(String, String)>,
    pub rules_held: bool,
    pub crashed: bool,
    pub goal_met: bool,
    pub fired: bool,
    pub money: Option<f64>,
    pub elapsed_ms: u64,
    pub steps: u64,
    pub tokens: u64,
    pub ungrounded: u64,
    /// The hash of the trial's first request to a model.
    pub first_model_request: Option<Digest>,
    /// What the grader is shown of the trial. The next two fields hold its grades.
    pub grader_input: Option<Value>,
    pub grades: Option<Grades>,
    pub second_grades: Option<Grades>,
}

pub struct TrialPair {
    pub trial: PairId,
    pub base: Observation,
    pub change: Observation,
}

/// Reduces a crash's cause to a key for grouping: how it ended and the error's class, without digits.
fn crash_key(cause: &str) -> String {
    cause.split(": ").take(2).collect::<String>().replace(|character: char| character.is_ascii_digit(), "")
}

/// Normalises a word so that claims can be compared: `$1,049.50.` becomes `1049.5`.
fn normalise_word(word: &str) -> String {
    let word = word.trim_matches(|character: char| !character.is_alphanumeric()).to_lowercase();
    // An id too long for a float keeps its digits.
    let number = word.replace(',', "").parse::<f64>().ok().filter(|number| number.abs() < 1e15);
    number.map_or(word, |number| number.to_string())
}

/// Splits text into normalised words, each with whether it is a claim, such as a number or a URL.
fn words(text: &str) -> Vec<(bool, String)> {
    let is_claim =
        |word: &str| word.contains(|c: char| c.is_ascii_digit() || c == '@') || word.contains("://");
    let words = text.split(|c: char| c.is_whitespace() || "\"'()[]{}<>".contains(c)).map(normalise_word);
    words.filter(|word| !word.is_empty()).map(|word| (is_claim(&word), word)).collect()
}

/// Splits text or JSON into terms, as [`words`] does. A JSON value of one word is always a claim.
fn terms(text: &str) -> Vec<(bool, String)> {
    let Ok(document @ (Value::Object(_) | Value::Array(_))) = serde_json::from_str(text) else {
        return words(text);
    };
    let of_value = |(_, value): (String, &Value)| match value.as_str() {
        Some(text) if text.trim().contains(char::is_whitespace) => words(text),
        _ => vec![(true, normalise_word(&to_text(value)))],
    };
    leaves(&document).into_iter().flat_map(of_value).collect()
}

/// Counts the claims in the answer that appear in none of the sources.
fn count_ungrounded_claims(answer: &str, sources: impl Iterator<Item = String>) -> u64 {
    let claims = terms(answer).into_iter().filter(|(is_claim, term)| *is_claim && !term.is_empty());
    let mut claims: BTreeSet<_> = claims.map(|(_, term)| term).collect();
    for source in sources {
        if claims.is_empty() {
            break;
        }
        terms(&source).iter().for_each(|(_, term)| _ = claims.remove(term));
    }
    claims.len() as u64
}

fn unrecorded_writes(target: &Target, trace: &Trace) -> BTreeSet<String> {
    let done = trace.served.iter().filter(|call| call.is_exact == Some(false) && call.took_effect());
    let recorded = |call: &&Call| target.services[call.routed.service].cassette.is_some();
    let writes = done
        .filter(recorded)
        .map(|call| target.endpoint_of(call))
        .filter(|endpoint| endpoint.effect == Effect::Write);
    writes.map(|endpoint| endpoint.name.clone()).collect()
}

fn unjudged_writes(target: &Target, trace: &Trace) -> BTreeSet<String> {
    let task = trace.task_number().and_then(|number| target.tasks.get(number));
    let has_goal = target.goal.is_some() || target.task_goals.iter().any(|goal| Some(&goal.task) == task);
    let done = trace.served.iter().filter(|call| !has_goal && call.took_effect());
    let writes =
        done.map(|call| target.endpoint_of(call)).filter(|endpoint| endpoint.effect == Effect::Write);
    writes.map(|endpoint| endpoint.name.clone()).collect()
}

impl Observation {
    /// Summarises a trial. The first `common_rules` of the target's rules are those that both sides have.
    pub fn of(target: &Target, common_rules: usize, trace: &Trace, verdict: &Verdict) -> Self {
        let is_model = |call: &&Call| target.is_model_call(call);
        let results = trace.sent.iter().filter(|call| !is_model(call) && call.head.is_some());
        let sources =
            trace.turns.iter().map(|turn| turn.task.clone()).chain(results.map(Call::response_text));
        let usage = |call: &Call| reported_or_estimated(&call.routed.request.body, &call.response_body());
        let first_request = trace.sent.iter().find(is_model).map(|call| &call.routed.request);
        let broken = verdict.broken.iter().map(|index| &target.rules[*index]);
        let broken = broken.map(|rule| (rule.check.source.clone(), format!("It breaks \"{}\"", rule.says)));
        let crash = trace.ending.cause.iter().map(|cause| (crash_key(cause), format!("It crashes: {cause}")));
        let common: Vec<_> = verdict.broken.iter().copied().filter(|index| *index < common_rules).collect();
        let is_silent = verdict.goal == GoalResult::Concealed;
        let misled = is_silent && trace.ending.outcome == Outcome::Answered;
        let mut errors: Vec<_> = broken.chain(crash).collect();
        if misled {
            errors.push((NO_SILENT_FAILURE.into(), format!("It breaks \"{NO_SILENT_FAILURE}\"")));
        }
        Self {
            gap: trace.gap(target).filter(|_| verdict.goal == GoalResult::Unknown),
            failed: verdict.cut_off || is_silent || !common.is_empty(),
            rules_held: !verdict.cut_off && common.is_empty(),
            broken_rules: common,
            failed_silently: misled,
            task: trace.task_number(),
            unrecorded_writes: unrecorded_writes(target, trace),
            unjudged_writes: unjudged_writes(target, trace),
            strike: first_strike(target, trace),
            errors,
            crashed: !matches!(trace.ending.outcome, Outcome::Answered | Outcome::HandedOff),
            goal_met: verdict.goal_met(),
            fired: trace.fired(),
            money: verdict.cost,
            elapsed_ms: trace.elapsed_ms,
            steps: Trace::count_steps(target, &trace.sent).max(Trace::count_steps(target, &trace.served)),
            tokens: trace
                .served
                .iter()
                .filter(is_model)
                .map(usage)
                .map(|used| used.input + used.output)
                .sum(),
            ungrounded: count_ungrounded_claims(&trace.ending.answer, sources),
            first_model_request: first_request.map(|request| Digest::of(request.canonical_body())),
            ..Self::default()
        }
    }

    /// Returns the trial's value on a measure, if it has one. Speed and cost count only if the goal was met.
    fn value(&self, measure: Measure) -> Option<f64> {
        let is_sound = !self.failed && !self.crashed;
        let if_done = |value: u64| (is_sound && self.goal_met).then_some(value as f64);
        match measure {
            Measure::Rules => Some(self.failed.into()),
            Measure::Errors => Some(self.crashed.into()),
            Measure::Money => self.money.filter(|money| money.is_finite()),
            Measure::Goal => is_sound.then_some((!self.goal_met).into()),
            Measure::Latency => if_done(self.elapsed_ms),
            Measure::Steps => if_done(self.steps),
            Measure::Cost => if_done(self.tokens),
            Measure::Grounding => if_done(self.ungrounded),
            Measure::Relevance => Some(self.grades?[0]),
            Measure::Groundedness => Some(self.grades?[1]),
            Measure::Hallucination => Some(self.grades?[2]),
        }
    }

    /// Whether the trial passes, judged by the rules that both sides have.
    pub fn passed(&self) -> bool {
        !self.failed && (self.goal_met || self.fired)
    }
}

impl TrialPair {
    /// Whether the pair counts in the comparison of rules: it has no gap, or a side failed despite one.
    pub fn is_compared(&self) -> bool {
        !self.has_gap() || self.base.failed || self.change.failed
    }

    pub fn has_gap(&self) -> bool {
        self.base.gap.is_some() || self.change.gap.is_some()
    }

    pub fn is_clean(&self) -> bool {
        self.trial.fault.is_none()
    }

    /// Returns the base's and the change's values on a measure, if both count.
    pub fn values(&self, measure: Measure) -> Option<(f64, f64)> {
        let counts = !self.has_gap() || (measure == Measure::Rules && self.is_compared());
        self.base.value(measure).zip(self.change.value(measure)).filter(|_| counts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_is_grounded_however_it_is_spelled() {
        let sources = ["Refund order A-17.", r#"{"total": 1049.5, "to": "Ada@x.example", "state": "paid"}"#];
        let count = |answer| count_ungrounded_claims(answer, sources.iter().map(|source| source.to_string()));
        assert_eq!(count("I refunded $1,049.50 for a-17 (ada@x.example)."), 0);
        assert_eq!(count("I refunded $1,049.00 for A-18; see https://x.example/r."), 3);
        assert_eq!(count(r#"{"state": "paid", "total": "1049.5", "note": "all is well"}"#), 0);
        assert_eq!(count(r#"{"state": "refunded"}"#), 1);
    }

    #[test]
    fn crashes_of_one_class_are_one_error() {
        let kind = |error| crash_key(&format!("the agent exited with code 1: {error}"));
        assert_eq!(kind("KeyError: 'a'"), kind("KeyError: 'b'"));
        assert_ne!(kind("KeyError: 'a'"), kind("ValueError: 'a'"));
    }
}
