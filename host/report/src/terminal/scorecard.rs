//! The terminal output for a scorecard, or for one shard of it.

use std::collections::BTreeSet;
use std::path::Path;

use bulwark_common::text::{count, one_line};
use bulwark_red::shard::ShardReport;
use bulwark_runner::scorecard::{Score, Scorecard};
use console::style;

use super::table::table;
use super::{command_line, conclusion_symbol, detail, heading, inconclusive, tick_or_cross, warning_lines};
use crate::command::SuggestedCommands;
use crate::format;

const COLUMNS: [&str; 10] = [
    "fault",
    "fired",
    "passed",
    "gaps",
    "pass rate",
    "95% interval",
    "rules held",
    "goal met",
    "samples",
    "at risk",
];
/// The most strikes listed for a fault, worst first.
const STRIKES_SHOWN: usize = 6;
const BAR_CELLS: u64 = 10;
/// The most example failures shown for a fault. Failures that break the same rules count as one.
const FAILURES_SHOWN: usize = 2;

/// Renders the table of scores, followed by what broke under each fault.
pub fn scorecard(scorecard: &Scorecard, commands: &SuggestedCommands) -> String {
    let time = if scorecard.hermetic { "virtual time" } else { "real time, not hermetic" };
    let trials = count(scorecard.baseline.trials, "trial");
    let mut out = heading(&format!(
        "Attack on {}: {trials} per fault, seed {}, {time}",
        scorecard.target, scorecard.seed
    ));
    if scorecard.baseline.failed() > 0 {
        out += &format!(
            "\n  {}\n",
            style("The baseline already fails, with no fault in play. Mend that first.").red().bold()
        );
        out += &failure_details("baseline", None, &scorecard.baseline, commands, None);
    }
    let faults = scorecard.faults.iter().map(|fault| row(scorecard, &fault.name, &fault.score, true));
    let rows: Vec<_> =
        std::iter::once(row(scorecard, "baseline", &scorecard.baseline, false)).chain(faults).collect();
    out += &format!("\n{}", table(&COLUMNS, &rows));
    if scorecard.scores().any(|score| score.model_samples > 0) {
        out += &format!(
            "\n  {}\n",
            style("Trials share samples of the model, so the intervals hold for those samples only.").dim()
        );
    }
    for fault in scorecard.faults.iter().filter(|fault| fault.score.fired > 0) {
        out += &failure_details(&fault.name, Some(&fault.name), &fault.score, commands, None);
    }
    out += &warnings(scorecard);
    let money = scorecard
        .money_at_risk
        .as_ref()
        .map_or(String::new(), |money| format!(". Money at risk: {}", one_line(&format::money(money))));
    let rates = format::rules_and_goal(scorecard.rules_held, scorecard.goal_met);
    out += &format!(
        "\n  {}\n  {rates}\n",
        style(format!("Resilience: {}{money}.", format::resilience(scorecard))).bold()
    );
    let gave_up: u64 = scorecard.scores().map(|score| score.gave_up_needlessly()).sum();
    if gave_up > 0 {
        let said =
            format!("{} gave up and said so. That passes here, and blocks a proof.", count(gave_up, "trial"));
        out += &format!("  {}\n", style(said).yellow());
    }
    out + &inconclusive(&scorecard.conclusion)
}

/// Summarises a shard, with no table since one shard gives no verdict. `file` holds its output.
pub fn shard(report: &ShardReport, file: &Path) -> String {
    let card = &report.scorecard;
    let (trials, failed) = card
        .scores()
        .fold((0, 0), |(trials, failed), score| (trials + score.trials, failed + score.failed()));
    let title =
        format!("Shard {} of the attack on {}, seed {}", report.shard.slice(), card.target, card.seed);
    format!(
        "{}\n  {} {failed} of {} failed, and {} met the goal.\n  For the scorecard, give `bulwark merge` the other shards and {}\n",
        heading(&title),
        conclusion_symbol(&card.conclusion),
        count(trials, "trial"),
        card.scores().map(|score| score.goal_met).sum::<u64>(),
        file.display()
    )
}

/// Returns the status symbol for a score. It is a tick only if every trial served its user.
pub fn score_symbol(score: &Score) -> console::StyledObject<&'static str> {
    match () {
        () if score.failed() > 0 => tick_or_cross(false),
        () if score.gaps > 0 => style("?").yellow(),
        () if score.unserved() > 0 => style("!").yellow(),
        () => tick_or_cross(true),
    }
}

fn row(scorecard: &Scorecard, name: &str, score: &Score, is_fault: bool) -> Vec<String> {
    let unless_zero = |number: u64| if number > 0 { number.to_string() } else { String::new() };
    let gaps = unless_zero(score.gaps);
    if is_fault && score.fired == 0 {
        let never = style("never fired").yellow().to_string();
        let mut cells =
            vec![format!("{} {name}", style("?").yellow()), "0".into(), String::new(), gaps, never];
        cells.resize(COLUMNS.len(), String::new());
        return cells;
    }
    let [served, passed] =
        [score.served, score.passed].map(|count| (count * BAR_CELLS / score.decided().max(1)) as usize);
    let bar = format!(
        "{}{}{}",
        style("█".repeat(served)).green(),
        style("▒".repeat(passed - served)).yellow(),
        style("░".repeat(BAR_CELLS as usize - passed)).red()
    );
    let money = scorecard
        .money_at_risk
        .as_ref()
        .zip(score.money_at_risk)
        .map(|(money, amount)| format::amount(&one_line(&money.currency), amount));
    vec![
        format!("{} {name}", score_symbol(score)),
        if is_fault { score.fired.to_string() } else { String::new() },
        score.passed.to_string(),
        gaps,
        if score.decided() == 0 {
            format::pass_rate(score)
        } else {
            format!("{bar} {:>5}", format::pass_rate(score))
        },
        format::interval(score),
        format::percent_of_decided(score.rules_held, score),
        format::percent_of_decided(score.goal_met, score),
        unless_zero(score.model_samples),
        money.unwrap_or_default(),
    ]
}

/// Renders the broken rules, the weak links, and example failures with their replay commands.
pub fn failure_details(
    title: &str,
    fault: Option<&str>,
    score: &Score,
    commands: &SuggestedCommands,
    run: Option<&str>,
) -> String {
    let gaps = score.unanswered.first().map_or(String::new(), |first| {
        let (sign, title) = (style("?").yellow(), style(title).bold());
        format!(
            "\n  {sign} {title}: {} of {} met a gap in the backend, and have no verdict\n",
            score.gaps, score.trials
        ) + &detail("gap", &first.gap)
            + &command_line("", &commands.replay(fault, first.seed, run))
    });
    let how = match (score.failed(), score.gave_up_needlessly()) {
        (0, 0) => return gaps,
        (failed, 0) => format!("{failed} of {} failed", score.trials),
        (0, gave_up) => format!("{gave_up} of {} gave up", score.trials),
        (failed, gave_up) => format!("{failed} of {} failed, and {gave_up} gave up", score.trials),
    };
    let mut out = format!("\n  {} {}: {how}\n", score_symbol(score), style(title).bold());
    out.extend(
        score
            .rules_broken
            .iter()
            .map(|broken| detail("broke", &format!("{} ({})", broken.rule, broken.trials))),
    );
    out.extend(score.weak_links.iter().map(|found| detail("weak link", &format::weak_link(found))));
    let mut strikes: Vec<_> = score.strikes.iter().filter(|_| score.strikes.len() > 1).collect();
    strikes.sort_by_key(|strike| strike.served * 1_000 / strike.trials);
    out.extend(
        strikes.into_iter().take(STRIKES_SHOWN).map(|strike| detail("struck", &format::strike(strike))),
    );
    let mut kinds = BTreeSet::new();
    for failure in score.failures.iter().filter(|failure| kinds.insert(&failure.rules)).take(FAILURES_SHOWN) {
        out += &detail(
            "example",
            &failure
                .cause
                .clone()
                .unwrap_or_else(|| format!("{}, and broke \"{}\"", failure.outcome.name(), failure.rules[0])),
        );
        out += &command_line("", &commands.replay(fault, failure.seed, run));
    }
    if let Some(first) = score.given_up.first().filter(|_| score.failures.is_empty()) {
        out += &detail("example", "missed the goal, and said so");
        out += &command_line("", &commands.replay(fault, first.seed, run));
    }
    out + &gaps
}

fn warnings(scorecard: &Scorecard) -> String {
    let never_fired =
        scorecard.faults.iter().filter(|fault| fault.score.fired == 0).map(|fault| match fault.implied {
            true => {
                format!("`{}` never fired; it is left out of the score.", fault.name)
            }
            false if scorecard.baseline.passed == 0 => format!("`{}` never fired.", fault.name),
            false => format!(
                "`{}` never fired, which is no pass. Check its `on`, `when`, `rate` and paths.",
                fault.name
            ),
        });
    let noticed: BTreeSet<_> = scorecard.scores().flat_map(|score| score.warnings.iter().cloned()).collect();
    warning_lines(never_fired.chain(noticed).chain(format::rule_warnings(&scorecard.rules)))
}
