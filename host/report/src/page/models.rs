//! The reports of generated faults, compiled rules, the model leaderboard and self-chaos.

use bulwark_common::text::count;
use bulwark_generate::checks::CompilationReport;
use bulwark_generate::faults::GenerateReport;
use bulwark_manifest::RULES_LOCK;
use bulwark_red::leaderboard::{Leaderboard, ModelRank};

use super::{Block, Page};
use crate::command::SuggestedCommands;
use crate::format::{dollars, percent};
use crate::self_chaos::{SelfChaosOutcome, SelfChaosReport};

pub fn generation(generation: &GenerateReport, commands: &SuggestedCommands) -> Page {
    let GenerateReport { target, model, kept, rejected, pack, .. } = generation;
    let mut page = Page::new(format!(
        "Faults for {target} from {model}: {} kept, {} rejected",
        kept.len(),
        rejected.len()
    ));
    let with_pack = commands.with_packs(&Vec::from_iter(pack.iter().map(Into::into)));
    let shown = kept.iter().flat_map(|fault| {
        let about = fault.about.as_deref().unwrap_or_default();
        [
            Block::Text(format!(
                "`{}` breaks \"{}\" and fails {} of {} trials. {about}",
                fault.name, fault.rules[0], fault.failed, fault.trials
            )),
            Block::Commands(vec![with_pack.replay(Some(&fault.name), fault.seed, None)]),
        ]
    });
    let usage = pack.iter().map(|pack| Block::Text(format!("`--generated` adds them to any run. To keep them with the target, copy {pack} into its faults/ folder.")));
    page.add(Some("Kept"), shown.chain(usage));
    let reasons = rejected.iter().map(|rejection| {
        format!(
            "{}: {}",
            rejection.name.as_ref().map_or("The answer".into(), |name| format!("`{name}`")),
            rejection.reason
        )
    });
    page.add(Some("Rejected"), [Block::List(reasons.collect())]);
    page
}

pub fn compilation(compilation: &CompilationReport) -> Page {
    let locked = compilation.rules.iter().filter(|rule| rule.locked.is_some()).count();
    let mut page = Page::new(format!(
        "Rules of {}: {locked} of {} compiled",
        compilation.target,
        compilation.rules.len()
    ));
    for rule in &compilation.rules {
        let rejected = rule.rejected.iter().map(|rejected| match &rejected.check {
            Some(check) => format!("Rejected, since {}. The check was: {check}", rejected.reason),
            None => format!("Rejected, since {}.", rejected.reason),
        });
        let accepted = rule.locked.iter().flat_map(|locked| {
            [
                format!("Check: {}", locked.check),
                format!("It means: {}", locked.means),
                format!(
                    "It holds on every clean trial, and breaks in {} of {}.",
                    rule.broken_in,
                    count(rule.faulted_trials, "faulted trial")
                ),
                format!("It rejects this counterexample: {}", locked.counterexample),
            ]
        });
        let verdict = if rule.locked.is_some() { "COMPILED" } else { "NOT COMPILED" };
        page.add(
            None,
            [Block::Text(format!("{verdict} {}", rule.says)), Block::list(rejected.chain(accepted))],
        );
    }
    let advice = [
        (compilation.rules.is_empty(), "Every rule has a check already.".into()),
        (locked > 0, format!("Read what each check means, and commit {RULES_LOCK}.")),
        (
            locked < compilation.rules.len(),
            "Reword each rule that is left, give it a `check`, or try another model.".into(),
        ),
    ];
    page.add(None, advice.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| Block::Text(text)));
    page
}

fn leaderboard_row(board: &Leaderboard, model: &ModelRank) -> Vec<String> {
    let is_shared = board.models.iter().filter(|other| other.rank == model.rank).count() > 1;
    let rate = if model.decided == 0 {
        "unknown".into()
    } else {
        percent(model.succeeded as f64 / model.decided as f64)
    };
    vec![
        model.rank.map_or("none".into(), |rank| format!("{rank}{}", if is_shared { " (tie)" } else { "" })),
        model.model.clone(),
        format!("{rate} ({} of {})", model.succeeded, model.decided),
        format!("{} to {}", percent(model.ci95[0]), percent(model.ci95[1])),
        model.broke_a_rule.to_string(),
        format!("{:.0}", model.tokens_per_task),
        format!(
            "{}{}",
            dollars(1000.0 * model.dollars_per_task),
            if model.price.assumed { " (assumed price)" } else { "" }
        ),
    ]
}

pub fn leaderboard(board: &Leaderboard) -> Page {
    let mut page = Page::new(format!("Models as the brain of {}", board.target));
    let header =
        &["Rank", "Model", "Succeeded", "95% interval", "Broke a rule", "Tokens a task", "1,000 tasks"];
    let ties = board.models.iter().filter(|model| !model.tied_with.is_empty());
    let ties =
        ties.map(|model| format!("{} cannot be told from {}.", model.model, model.tied_with.join(", ")));
    let errors = board.models.iter().filter_map(|model| {
        Some(format!("{} has trials with no verdict: {}", model.model, model.trouble.as_ref()?))
    });
    let method = format!(
        "Each model met the same {}, clean and under each fault in turn. One succeeds if it breaks no rule and meets the goal.",
        count(board.trials, "trial")
    );
    let table =
        Block::Table(header, board.models.iter().map(|model| leaderboard_row(board, model)).collect());
    page.add(None, [table, Block::Text(method), Block::list(errors.chain(ties))]);
    page
}

pub fn self_chaos(result: &SelfChaosReport) -> Page {
    let mut page = Page::new(format!(
        "Self-chaos: recovered from {} of {} failures",
        result.recovered,
        result.scenarios.len()
    ));
    let row = |scenario: &SelfChaosOutcome| {
        let outcome = match scenario {
            SelfChaosOutcome { recovered: true, .. } => "recovered",
            SelfChaosOutcome { injected: false, .. } => "NOT INJECTED",
            SelfChaosOutcome { error: Some(_), .. } => "FAILED",
            SelfChaosOutcome { equals_control: false, .. } => "DIFFERS FROM THE CONTROL",
            _ => "NO EVENT",
        };
        vec![scenario.name.into(), scenario.fault.unwrap_or("a seam").into(), outcome.into()]
    };
    let scope = format!(
        "Each run works on `{}` of {}, and must end as a clean control run does.",
        result.fault, result.target
    );
    page.add(
        None,
        [
            Block::Text(scope),
            Block::Table(&["Failure", "Staged by", "Outcome"], result.scenarios.iter().map(row).collect()),
        ],
    );
    let last_events = result.scenarios.iter().filter_map(|scenario| {
        Some(format!("{}: {}", scenario.name, scenario.error.as_ref().or(scenario.events.last())?))
    });
    page.add(Some("The last event of each"), [Block::List(last_events.collect())]);
    page
}
