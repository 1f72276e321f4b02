use std::collections::BTreeSet;
use std::path::Path;

use bulwark_campaign::scorecard::{Score, Scorecard};
use bulwark_campaign::shard::ShardReport;
use bulwark_core::text::{count, one_line};
use console::style;

use super::table::table;
use super::{command, detail, heading, mark, warning_lines};
use crate::command::Commands;
use crate::format;

const BAR_CELLS: u64 = 10;
/// Failures that break the same rules are shown once, and this many kinds at most.
const FAILURES_SHOWN: usize = 2;

/// The table, then what broke under each fault.
pub fn scorecard(scorecard: &Scorecard, commands: &Commands) -> String {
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
        out += &findings("baseline", None, &scorecard.baseline, commands, None);
    }
    let faults = scorecard.faults.iter().map(|fault| row(scorecard, &fault.name, &fault.score, true));
    let rows: Vec<_> =
        std::iter::once(row(scorecard, "baseline", &scorecard.baseline, false)).chain(faults).collect();
    out += &format!(
        "\n{}",
        table(
            &["fault", "fired", "passed", "gaps", "pass rate", "95% interval", "samples", "at risk"],
            &rows
        )
    );
    if scorecard.scores().any(|score| score.model_samples > 0) {
        out += &format!(
            "\n  {}\n",
            style("Trials share samples of the model, so the intervals hold for those samples only.").dim()
        );
    }
    for fault in scorecard.faults.iter().filter(|fault| fault.score.fired > 0) {
        out += &findings(&fault.name, Some(&fault.name), &fault.score, commands, None);
    }
    out += &warnings(scorecard);
    let money = scorecard
        .money_at_risk
        .as_ref()
        .map_or(String::new(), |money| format!(". Money at risk: {}", one_line(&format::money(money))));
    out + &format!("\n  {}\n", style(format!("Resilience: {}{money}.", format::resilience(scorecard))).bold())
}

/// A slice alone is no verdict, so it gets no table. `file` is where its output is kept.
pub fn shard(report: &ShardReport, file: &Path) -> String {
    let card = &report.scorecard;
    let (trials, failed) = card
        .scores()
        .fold((0, 0), |(trials, failed), score| (trials + score.trials, failed + score.failed()));
    let title =
        format!("Shard {} of the attack on {}, seed {}", report.shard.slice(), card.target, card.seed);
    format!(
        "{}\n  {} {failed} of {} failed.\n  For the scorecard, give `bulwark merge` the other shards and {}\n",
        heading(&title),
        mark(failed == 0),
        count(trials, "trial"),
        file.display()
    )
}

fn sign(score: &Score) -> console::StyledObject<&'static str> {
    if score.failed() == 0 && score.gaps > 0 { style("?").yellow() } else { mark(score.failed() == 0) }
}

fn row(scorecard: &Scorecard, name: &str, score: &Score, is_fault: bool) -> Vec<String> {
    let unless_zero = |number: u64| if number > 0 { number.to_string() } else { String::new() };
    let gaps = unless_zero(score.gaps);
    if is_fault && score.fired == 0 {
        let never = style("never fired").yellow().to_string();
        return vec![
            format!("{} {name}", style("?").yellow()),
            "0".into(),
            String::new(),
            gaps,
            never,
            String::new(),
            String::new(),
            String::new(),
        ];
    }
    let filled = (score.passed * BAR_CELLS / score.decided().max(1)) as usize;
    let bar = format!(
        "{}{}",
        style("█".repeat(filled)).green(),
        style("░".repeat(BAR_CELLS as usize - filled)).red()
    );
    let money = scorecard
        .money_at_risk
        .as_ref()
        .zip(score.money_at_risk)
        .map(|(money, amount)| format::amount(&one_line(&money.currency), amount));
    vec![
        format!("{} {name}", sign(score)),
        if is_fault { score.fired.to_string() } else { String::new() },
        score.passed.to_string(),
        gaps,
        if score.decided() == 0 {
            format::pass_rate(score)
        } else {
            format!("{bar} {:>5}", format::pass_rate(score))
        },
        format::interval(score),
        unless_zero(score.model_samples),
        money.unwrap_or_default(),
    ]
}

/// The broken rules, the weak links, and sample failures with their replay commands.
pub fn findings(
    title: &str,
    fault: Option<&str>,
    score: &Score,
    commands: &Commands,
    run: Option<&str>,
) -> String {
    let gaps = score.unanswered.first().map_or(String::new(), |first| {
        let (sign, title) = (style("?").yellow(), style(title).bold());
        format!(
            "\n  {sign} {title}: {} of {} met a gap in the backend, and have no verdict\n",
            score.gaps, score.trials
        ) + &detail("gap", &first.gap)
            + &command("", &commands.replay(fault, first.seed, run))
    });
    if score.failed() == 0 {
        return gaps;
    }
    let mut out = format!(
        "\n  {} {}: {} of {} failed\n",
        mark(false),
        style(title).bold(),
        score.failed(),
        score.trials
    );
    out.extend(
        score
            .rules_broken
            .iter()
            .map(|broken| detail("broke", &format!("{} ({})", broken.rule, broken.trials))),
    );
    out.extend(score.weak_links.iter().map(|found| detail("weak link", &format::weak_link(found))));
    let mut kinds = BTreeSet::new();
    for failure in score.failures.iter().filter(|failure| kinds.insert(&failure.rules)).take(FAILURES_SHOWN) {
        out += &detail(
            "example",
            &failure
                .cause
                .clone()
                .unwrap_or_else(|| format!("{}, and broke \"{}\"", failure.outcome.name(), failure.rules[0])),
        );
        out += &command("", &commands.replay(fault, failure.seed, run));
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
    warning_lines(never_fired.chain(noticed).chain(scorecard.rules.iter().flat_map(format::rule_doubts)))
}
