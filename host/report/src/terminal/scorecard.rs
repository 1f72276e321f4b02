//! The terminal output for a scorecard, or for one shard of it.

use std::path::Path;

use bulwark_common::text::{count, one_line};
use bulwark_core::native_mode::describe_clock;
use bulwark_red::shard::ShardReport;
use bulwark_runner::{Score, Scorecard};
use console::style;
use itertools::Itertools;

use super::parts::{Symbol, command_line, detail, heading, inconclusive, warning_lines, worst_symbol};
use super::table::table;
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
pub fn scorecard(card: &Scorecard, commands: &SuggestedCommands) -> String {
    let Scorecard { target, seed, baseline, faults, .. } = card;
    let time = describe_clock(card.hermetic, card.native.as_ref());
    let trials = count(baseline.trials, "trial");
    let mut out = heading(&format!("Attack on {target}: {trials} per fault, seed {seed}, {time}"));
    if let Some(error) = &card.could_not_start {
        return out + &could_not_start(error);
    }
    if baseline.failed() > 0 {
        let warning = "The baseline already fails, with no fault in play.";
        out += &format!("\n  {}\n", style(warning).red().bold());
        out += &failure_details(None, baseline, commands, None);
    }
    let mut rows = vec![row(card, "baseline", baseline, false)];
    rows.extend(faults.iter().map(|fault| row(card, &fault.name, &fault.score, true)));
    out += &format!("\n{}", table(&COLUMNS, &rows));
    out.extend(format::scorecard_notes(card).iter().map(|note| format!("\n  {}\n", style(note).dim())));
    for fault in faults.iter().filter(|fault| fault.score.fired > 0) {
        out += &failure_details(Some(&fault.name), &fault.score, commands, None);
    }
    out += &warning_lines(format::scorecard_warnings(card).into_iter());
    let mut summary = format!("Resilience: {}.", format::resilience(card));
    if let Some(money) = &card.money_at_risk {
        summary += &format!(" Money at risk: {}.", one_line(&format::money(money)));
    }
    let rates = format::rules_and_goal(card.rules_held, card.goal_met);
    out += &format!("\n  {}\n  {rates}\n", style(summary).bold());
    let gave_up: u64 = card.scores().map(Score::gave_up_needlessly).sum();
    if gave_up > 0 {
        let note = count(gave_up, "trial") + " gave up and said so. That passes here, and blocks a proof.";
        out += &format!("  {}\n", style(note).yellow());
    }
    out + &inconclusive(&card.conclusion)
}

fn could_not_start(error: &str) -> String {
    let title = style("The agent could not start.").red().bold();
    format!("\n  {title} Every clean trial crashed before its first call.\n{}", detail("cause", error))
}

/// Summarises a shard, with no table since one shard gives no verdict. `file` holds its output.
pub fn shard(ShardReport { scorecard: card, shard }: &ShardReport, file: &Path) -> String {
    let sum = |of: fn(&Score) -> u64| card.scores().map(of).sum::<u64>();
    let symbol = worst_symbol(card.conclusion.failed(), !card.held(), false);
    format!(
        "{}\n  {symbol} {} of {} failed, and {} met the goal.\n  For the scorecard, give `bulwark merge` the other shards and {}\n",
        heading(&format!("Shard {} of the attack on {}, seed {}", shard.slice(), card.target, card.seed)),
        sum(Score::failed),
        count(sum(|score| score.trials), "trial"),
        sum(|score| score.goal_met),
        file.display()
    )
}

/// Returns the status symbol for a score. It is a tick only if every trial served its user.
pub fn score_symbol(score: &Score) -> Symbol {
    worst_symbol(score.failed() > 0, score.gaps > 0, score.unserved() > 0)
}

/// Formats a count for a table, in which a column of zeros is left out.
pub fn unless_zero(number: u64) -> String {
    if number > 0 { number.to_string() } else { String::new() }
}

/// Renders the pass rate with a bar of the trials that served their user, gave up, and failed.
fn pass_bar(score: &Score) -> String {
    if score.decided() == 0 {
        return format::pass_rate(score);
    }
    let [served, passed] =
        [score.served, score.passed].map(|count| (count * BAR_CELLS / score.decided()) as usize);
    format!(
        "{}{}{} {:>5}",
        style("█".repeat(served)).green(),
        style("▒".repeat(passed - served)).yellow(),
        style("░".repeat(BAR_CELLS as usize - passed)).red(),
        format::pass_rate(score)
    )
}

fn row(card: &Scorecard, name: &str, score: &Score, is_fault: bool) -> Vec<String> {
    let gaps = unless_zero(score.gaps);
    if is_fault && score.fired == 0 {
        let (name, never) = (format!("{} {name}", style("?").yellow()), style("never fired").yellow());
        let mut cells = vec![name, "0".into(), String::new(), gaps, never.to_string()];
        cells.resize(COLUMNS.len(), String::new());
        return cells;
    }
    let money = card.money_at_risk.as_ref().zip(score.money_at_risk);
    vec![
        format!("{} {name}", score_symbol(score)),
        if is_fault { score.fired.to_string() } else { String::new() },
        score.passed.to_string(),
        gaps,
        pass_bar(score),
        format::interval(score.ci95),
        format::percent_of(score.rules_held, score.decided()),
        format::percent_of(score.goal_met, score.decided()),
        unless_zero(score.model_samples),
        money.map_or(String::new(), |(money, amount)| format::amount(&one_line(&money.currency), amount)),
    ]
}

/// Renders the broken rules, the weak links, and example failures with their replay commands.
pub fn failure_details(
    fault: Option<&str>,
    score: &Score,
    commands: &SuggestedCommands,
    run: Option<&str>,
) -> String {
    let (title, trials) = (style(fault.unwrap_or("baseline")).bold(), score.trials);
    let example =
        |label, text: &str, seed| detail(label, text) + &command_line("", &commands.replay(fault, seed, run));
    let gaps = score.unanswered.first().map_or(String::new(), |first| {
        let how = format!("{} of {trials} met a gap in the backend, and have no verdict", score.gaps);
        format!("\n  {} {title}: {how}\n{}", style("?").yellow(), example("gap", &first.gap, first.seed))
    });
    let how = match (score.failed(), score.gave_up_needlessly()) {
        (0, 0) => return gaps,
        (failed, 0) => format!("{failed} of {trials} failed"),
        (0, gave_up) => format!("{gave_up} of {trials} gave up"),
        (failed, gave_up) => format!("{failed} of {trials} failed, and {gave_up} gave up"),
    };
    let mut out = format!("\n  {} {title}: {how}\n", score_symbol(score));
    for broken in &score.rules_broken {
        out += &detail("broke", &format!("{} ({})", broken.rule, broken.trials));
    }
    out.extend(score.weak_links.iter().map(|found| detail("weak link", &format::weak_link(found))));
    if score.strikes.len() > 1 {
        let strikes = score.strikes.iter().sorted_by_key(|strike| strike.served * 1_000 / strike.trials);
        out.extend(
            strikes
                .take(STRIKES_SHOWN)
                .map(|strike| detail("struck", &format::strike(strike, str::to_owned))),
        );
    }
    for failure in score.failures.iter().unique_by(|failure| &failure.rules).take(FAILURES_SHOWN) {
        let broke = || format!("{}, and broke \"{}\"", failure.outcome.name(), failure.rules[0]);
        out += &example("example", &failure.cause.clone().unwrap_or_else(broke), failure.seed);
    }
    if let Some(first) = score.given_up.first().filter(|_| score.failures.is_empty()) {
        out += &example("example", "missed the goal, and said so", first.seed);
    }
    if let Some(command) = commands.live_replay(fault, score, run) {
        out += &detail("live", "to see what the real model does there:");
        out += &command_line("", &command);
    }
    out + &gaps
}
