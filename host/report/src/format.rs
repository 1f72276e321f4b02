//! Formats numbers and verdicts, so that every report writes them in the same way.

use bulwark_common::text::count;
use bulwark_core::conclusion::ConclusionStatus;
use bulwark_fix::ProofClaim;
use bulwark_fix::baseline::{BaselineComparison, ComparedScore, Counts, ScoreChange};
use bulwark_fix::guard::CheckReport;
use bulwark_gate::GateReport;
use bulwark_rules::coverage::{RuleCoverage, untested_rules};
use bulwark_runner::{
    LocatedWeakLink, ModelKind, MoneyAtRisk, Score, Scorecard, SimulatedAnswers, StrikeScore,
};
use itertools::Itertools;

/// Formats a share as a percentage to one decimal place, never rounding to 100% or 0%.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        exact if exact == 0.0 || exact == 100.0 => format!("{exact:.0}%"),
        inexact => format!("{:.1}%", inexact.clamp(0.1, 99.9)),
    }
}

pub fn percent_or_unknown(share: Option<f64>) -> String {
    share.map_or("unknown".into(), percent)
}

/// Formats `part` as a percentage of `whole`, which is unknown if `whole` is 0.
pub fn percent_of(part: u64, whole: u64) -> String {
    percent_or_unknown((whole > 0).then(|| part as f64 / whole as f64))
}

/// Formats a configured share, such as an SLO, as a percentage with all of its digits.
pub fn exact_percent(share: f64) -> String {
    format!("{}%", format!("{:.7}", share * 100.0).trim_end_matches('0').trim_end_matches('.'))
}

pub fn pass_rate(score: &Score) -> String {
    percent_of(score.passed, score.decided())
}

pub fn interval([low, high]: [f64; 2]) -> String {
    format!("{} to {}", percent(low), percent(high))
}

pub fn resilience(scorecard: &Scorecard) -> String {
    percent_or_unknown(scorecard.resilience)
}

/// Formats how often the rules held and the goal was met. Reports show this beside the resilience.
pub fn rules_and_goal(rules_held: Option<f64>, goal_met: Option<f64>) -> String {
    let [rules, goal] = [rules_held, goal_met].map(percent_or_unknown);
    format!("Rules held: {rules}. Goal met: {goal}.")
}

pub fn rules_and_goal_change(before: &Scorecard, after: &Scorecard) -> String {
    let rules = [before.rules_held, after.rules_held].map(percent_or_unknown).join(" → ");
    let goal = [before.goal_met, after.goal_met].map(percent_or_unknown).join(" → ");
    format!("Rules held: {rules}. Goal met: {goal}.")
}

/// Formats the score of one strike, as in "refund, call 2: 3 of 17 pass, and 0 meet the goal".
/// `name` formats the endpoint's name.
pub fn strike(strike: &StrikeScore, name: fn(&str) -> String) -> String {
    let place = match (&strike.at.endpoint, strike.at.call) {
        (None, _) => "the start".into(),
        (Some(endpoint), 0) => name(endpoint),
        (Some(endpoint), call) => format!("{}, call {call}", name(endpoint)),
    };
    format!("{place}: {} of {} pass, and {} meet the goal", strike.passed, strike.trials, strike.goal_met)
}

/// Formats an amount of money in whole units, with commas between thousands.
pub fn amount(currency: &str, amount: f64) -> String {
    let digits = format!("{:.0}", amount.abs());
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    format!("{}{currency}{}", if amount <= -0.5 { "-" } else { "" }, groups.join(","))
}

/// Formats dollars to the cent, or to two significant digits below ten cents.
pub fn dollars(amount: f64) -> String {
    let places = if amount > 0.0 { (1.0 - amount.log10().floor()).clamp(2.0, 9.0) } else { 2.0 };
    format!("${amount:.*}", places as usize)
}

pub fn money(money: &MoneyAtRisk) -> String {
    format!("{} per {} {}", amount(&money.currency, money.amount), amount("", money.per as f64), money.unit)
}

pub fn weak_link(found: &LocatedWeakLink) -> String {
    let endpoint = found.link.endpoint.as_ref().map_or(String::new(), |endpoint| format!("{endpoint}: "));
    let location = found.location.as_ref().map_or(String::new(), |location| format!(" ({location})"));
    format!("{endpoint}{}{location}", found.says)
}

/// Returns warnings about rules that no trial exercised, or that read a field that no trial has.
pub fn rule_warnings(rules: &[RuleCoverage]) -> Vec<String> {
    let mut warnings = untested_rules(rules, |RuleCoverage { says, needs, .. }| {
        let needs = needs.as_deref().unwrap_or_default();
        format!("no trial tested \"{says}\"; that takes a trial in which {needs}.")
    });
    for RuleCoverage { says, absent_fields, .. } in rules {
        for field in absent_fields {
            warnings.push(format!("\"{says}\" reads `{field}`, which no trial has."));
        }
    }
    warnings
}

/// Lists what a reader must know to judge a scorecard: faults that never fired, and rules that nothing tested.
pub fn scorecard_warnings(card: &Scorecard) -> Vec<String> {
    if card.could_not_start.is_some() {
        return Vec::new();
    }
    let never_fired = card.faults.iter().filter(|fault| fault.score.fired == 0).map(|fault| {
        let ending = match (fault.implied, card.baseline.passed) {
            (true, _) => "; it is left out of the score.",
            (false, 0) => ".",
            (false, _) => ", which is no pass. Check its `on`, `when`, `rate` and paths.",
        };
        format!("`{}` never fired{ending}", fault.name)
    });
    let noticed = card.scores().flat_map(|score| &score.warnings).sorted().dedup().cloned();
    never_fired.chain(noticed).chain(rule_warnings(&card.rules)).collect()
}

/// Says how far a scorecard's trials rest on samples of a model, or on simulated answers.
pub fn scorecard_notes(card: &Scorecard) -> Vec<String> {
    let shares_samples = card.scores().any(|score| score.model_samples > 0);
    let samples = "Trials share samples of the model, so the intervals hold for those samples only.";
    let no_goal = "The target has no goal, so any answer counts as the goal met.";
    let notes = [(shares_samples, samples), (!card.has_goal, no_goal)].into_iter();
    notes
        .filter(|(applies, _)| *applies)
        .map(|(_, note)| note.into())
        .chain(simulated_answers(card))
        .collect()
}

/// Says how many answers of simulated models and services were not exact, if there were any answers.
fn simulated_answers(card: &Scorecard) -> Option<String> {
    let SimulatedAnswers { all, inexact } =
        Some(card.simulated_answers()).filter(|answers| !answers.is_empty())?;
    let model =
        if card.model == ModelKind::Simulated { "The model is simulated from the recording. " } else { "" };
    Some(format!("{model}Of {}, {inexact} had no exact recording.", count(all, "simulated answer")))
}

pub fn claim(claim: &ProofClaim, slo: f64) -> String {
    let ProofClaim { trials_per_fault, struck, handed_off, gave_up, .. } = claim;
    let [confidence, slo] = [claim.confidence, slo].map(exact_percent);
    let samples = count(claim.model_samples, "sample");
    let (given, drawn) = match claim.model {
        ModelKind::Scripted => (String::new(), String::new()),
        ModelKind::Replayed => (format!(", given the model's recorded answers ({samples})"), String::new()),
        ModelKind::Simulated => (", on a model that is simulated from the recording".into(), String::new()),
        ModelKind::Live => (String::new(), format!(", with {samples} of the live model")),
    };
    let served = if claim.has_goal { "meet the goal" } else { "end in an answer" };
    let permanent_note = match &claim.permanent[..] {
        [] => String::new(),
        faults => format!(
            " No agent can outlast `{}`, so giving up and saying so counts there, as {gave_up} did.",
            faults.join("`, `")
        ),
    };
    format!(
        "With {confidence} confidence, at least {slo} of the trials that each fault strikes break no rule, and {served} or go to a person{given}. At least {trials_per_fault} struck trials per fault all did, on seeds that no attempt used{drawn}. Of {struck} in all, {handed_off} went to a person.{permanent_note}"
    )
}

pub fn gate_title(GateReport { target, verdict, confidence, .. }: &GateReport) -> String {
    format!("Bulwark gate on {target}: {}, with confidence {} of 100", verdict.name(), confidence.score)
}

/// Abbreviates a commit's id.
pub fn commit(id: &str) -> &str {
    id.get(..10).unwrap_or(id)
}

pub fn check_title(report: &CheckReport) -> String {
    let verdict = match report.conclusion.status {
        ConclusionStatus::Held => "PASSED",
        ConclusionStatus::Failed => "FAILED",
        ConclusionStatus::Inconclusive => "INCONCLUSIVE",
    };
    format!("Bulwark check on {}: {verdict}", report.target)
}

pub fn status(status: ScoreChange) -> &'static str {
    match status {
        ScoreChange::Same => "same",
        ScoreChange::Better => "better",
        ScoreChange::Noise => "within noise",
        ScoreChange::Dropped => "DROPPED",
        ScoreChange::Gone => "GONE",
        ScoreChange::NeverFired => "NO LONGER FIRES",
    }
}

/// Gives both rates that a baseline holds, since a drop in either one fails the check.
pub fn against_baseline(compared: &BaselineComparison) -> String {
    let [before, now] = [compared.resilience_before, compared.resilience].map(percent_or_unknown);
    let goal_met = |side: fn(&ComparedScore) -> Counts| {
        let faulted = compared.scores.iter().filter(|score| score.fault.is_some());
        let fired = faulted.map(side).filter(|counts| counts.fired > 0);
        percent_of(fired.clone().map(|counts| counts.goal_met).sum(), fired.map(|counts| counts.trials).sum())
    };
    format!(
        "Against `{}`: {}. Resilience: {before} → {now}. Goal met: {} → {}.",
        compared.file,
        status(compared.overall),
        goal_met(|score| score.before),
        goal_met(|score| score.now)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_never_hides_a_failure() {
        assert_eq!([1.0, 0.99996, 0.57, 0.00001, 0.0].map(percent), ["100%", "99.9%", "57.0%", "0.1%", "0%"]);
        assert_eq!([0.9, 0.99, 0.9999].map(exact_percent), ["90%", "99%", "99.99%"]);
        assert_eq!(
            [0.0, 999.6, 1_234_567.0, -12.0].map(|value| amount("$", value)),
            ["$0", "$1,000", "$1,234,567", "-$12"]
        );
    }
}
