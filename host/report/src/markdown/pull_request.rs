//! The description of the pull request for a `fix` run.

use bulwark_common::text::count;
use bulwark_core::Target;
use bulwark_fix::FixResult;
use bulwark_runner::scorecard::{FaultScore, Scorecard};

use super::{escape, escape_keeping_code, list, risks, table};
use crate::command::SuggestedCommands;
use crate::{format, page};

fn cell(fault: Option<&FaultScore>) -> String {
    match fault.map(|fault| &fault.score) {
        None => "not run".into(),
        Some(score) if score.fired == 0 => "never fired".into(),
        Some(score) => format!(
            "{} of {}; fired in {}; goal met in {}",
            format::pass_rate(score),
            score.trials,
            score.fired,
            score.goal_met
        ),
    }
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
        let in_run =
            |scorecard: Option<&Scorecard>| cell(scorecard.map(|scorecard| &scorecard.faults[index]));
        vec![escape(&fault.name), cell(Some(fault)), in_run(Some(after)), in_run(result.proof.as_ref())]
    });
    page += &format!(
        "\n## Pass rates\n\n{}",
        table(&["Fault", "Before", "After, same seeds", "Last run, unused seeds"], rows)
    );
    let accepted = result.accepted().map(|attempt| {
        format!(
            "**{}**, against {}. {}",
            escape(&attempt.fix),
            escape(&attempt.fault),
            escape_keeping_code(&attempt.reasons[0])
        )
    });
    let rejected = (result.attempts.len() - result.accepted().count()) as u64;
    page += &format!(
        "\n## Fixes\n\n{}\nThe Judge rejected {}. The postmortems list every attempt.\n",
        list(accepted),
        count(rejected, "proposal")
    );
    if !result.regressions.is_empty() {
        let tests = list(result.regressions.iter().map(|test| format!("`{}`", test.path())));
        page += &format!(
            "\n## Regression tests\n\nEach failed without its fix and passes with it. `bulwark check` runs them.\n\n{tests}"
        );
    }
    page + &format!("\n## Remaining risk\n\n{}\nRun seed: {}.\n", risks(result), before.seed)
}
