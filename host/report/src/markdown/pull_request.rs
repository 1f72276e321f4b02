//! The description of the pull request for a `fix` run.

use bulwark_common::text::count;
use bulwark_core::Target;
use bulwark_fix::FixResult;
use bulwark_runner::Score;

use super::text::{code, escape, escape_keeping_code, list, table};
use crate::command::SuggestedCommands;
use crate::{format, page};

fn cell(score: &Score) -> String {
    let Score { trials, fired, goal_met, .. } = *score;
    match fired {
        0 => "never fired".into(),
        _ => format!("{} of {trials}; fired in {fired}; goal met in {goal_met}", format::pass_rate(score)),
    }
}

fn risks(result: &FixResult) -> String {
    list(result.remaining_risk.iter().map(|risk| escape_keeping_code(risk)))
}

pub fn remaining_risk(result: &FixResult) -> String {
    format!("# Remaining risk\n\n{}", risks(result))
}

pub fn pull_request(target: &Target, result: &FixResult, commands: &SuggestedCommands) -> String {
    let (before, after) = (&result.before, &result.after);
    let (from, to) = (format::resilience(before), format::resilience(after));
    let verdict = match &result.claim {
        Some(claim) => format!("**Proven.** {}", format::claim(claim, result.slo)),
        None => "**Not proven.** See the remaining risk below.".into(),
    };
    let mut page = format!("# Harden {}: resilience {from} → {to}\n\n{verdict}\n", escape(&before.target));
    page += &format!("\n{}\n", format::rules_and_goal_change(before, after));
    if let Some((before, after)) = before.money_at_risk.as_ref().zip(after.money_at_risk.as_ref()) {
        let from = format::amount(&before.currency, before.amount);
        page += &format!("\nMoney at risk: {} → {}.\n", escape(&from), escape(&format::money(after)));
    }
    page.extend(page::rollout(target, result, commands).map(|steps| format!("\n{}", steps.markdown())));
    let rows = before.faults.iter().enumerate().map(|(index, fault)| {
        let proof = result.proof.as_ref().map_or("not run".into(), |proof| cell(&proof.faults[index].score));
        vec![escape(&fault.name), cell(&fault.score), cell(&after.faults[index].score), proof]
    });
    page += "\n## Pass rates\n\n";
    page += &table(&["Fault", "Before", "After, same seeds", "Last run, unused seeds"], rows);
    let accepted = list(result.accepted().map(|attempt| {
        let reason = escape_keeping_code(&attempt.reasons[0]);
        format!("{}, against {}. {reason}", code(&attempt.fix), code(&attempt.fault))
    }));
    let rejected = count((result.attempts.len() - result.accepted().count()) as u64, "proposal");
    let accepted = if result.accepted().next().is_some() { &accepted } else { "None was accepted.\n" };
    page += &format!("\n## Fixes\n\n{accepted}\n");
    page += &format!("The Judge rejected {rejected}. The postmortems list every attempt.\n");
    if !result.regressions.is_empty() {
        page += "\n## Regression tests\n\nEach failed without its fix and passes with it. `bulwark check` runs them.\n\n";
        page += &list(result.regressions.iter().map(|test| format!("`{}`", test.path())));
    }
    page + &format!("\n## Remaining risk\n\n{}\nRun seed: {}.\n", risks(result), before.seed)
}
