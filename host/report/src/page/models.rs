//! The reports of generated faults, compiled rules, the model leaderboard and self-chaos.

use bulwark_common::text::count;
use bulwark_generate::checks::CompilationReport;
use bulwark_generate::faults::GenerateReport;
use bulwark_manifest::RULES_LOCK;
use bulwark_red::leaderboard::{Leaderboard, ModelRank};

use super::{Block, Page};
use crate::command::SuggestedCommands;
use crate::format::{dollars, interval, percent_of};
use crate::self_chaos::{SelfChaosOutcome, SelfChaosReport};

pub fn generation(report: &GenerateReport, commands: &SuggestedCommands) -> Page {
    let GenerateReport { target, model, kept, rejected, pack, .. } = report;
    let counts = format!("{} kept, {} rejected", kept.len(), rejected.len());
    let mut page = Page::new(format!("Faults for {target} from {model}: {counts}"));
    let with_pack = commands.with_packs(&Vec::from_iter(pack.iter().map(Into::into)));
    page.section("Kept");
    for fault in kept {
        page.text(format!(
            "`{}` breaks \"{}\" and fails {} of {} trials. {}",
            fault.name,
            fault.rules[0],
            fault.failed,
            fault.trials,
            fault.about.as_deref().unwrap_or_default()
        ));
        page.commands([with_pack.replay(Some(&fault.name), fault.seed, None)]);
    }
    if let Some(pack) = pack {
        page.text(format!("`--generated` adds them to any run. To keep them with the target, copy {pack} into its faults/ folder."));
    }
    let reasons = rejected.iter().map(|rejection| match &rejection.name {
        Some(name) => format!("`{name}`: {}", rejection.reason),
        None => format!("The answer: {}", rejection.reason),
    });
    page.section("Rejected").add(Block::List(reasons.collect()));
    page
}

pub fn compilation(CompilationReport { target, rules, .. }: &CompilationReport) -> Page {
    let compiled = rules.iter().filter(|rule| rule.locked.is_some()).count();
    let mut page = Page::new(format!("Rules of {target}: {compiled} of {} compiled", rules.len()));
    for rule in rules {
        let rejected = rule.rejected.iter().map(|rejected| match &rejected.check {
            Some(check) => format!("Rejected, since {}. The check was: {check}", rejected.reason),
            None => format!("Rejected, since {}.", rejected.reason),
        });
        let trials = count(rule.faulted_trials, "faulted trial");
        let accepted = rule.locked.iter().flat_map(|locked| {
            [
                format!("Check: {}", locked.check),
                format!("It means: {}", locked.means),
                format!("It holds on every clean trial, and breaks in {} of {trials}.", rule.broken_in),
                format!("It rejects this counterexample: {}", locked.counterexample),
            ]
        });
        let verdict = if rule.locked.is_some() { "COMPILED" } else { "NOT COMPILED" };
        page.text(format!("{verdict} {}", rule.says));
        page.list(rejected.chain(accepted));
    }
    if rules.is_empty() {
        page.text("Every rule has a check already.");
    }
    if compiled > 0 {
        page.text(format!("Read what each check means, and commit {RULES_LOCK}."));
    }
    if compiled < rules.len() {
        page.text("Reword each rule that is left, give it a `check`, or try another model.");
    }
    page
}

fn leaderboard_row(board: &Leaderboard, model: &ModelRank) -> Vec<String> {
    let is_shared = board.models.iter().filter(|other| other.rank == model.rank).count() > 1;
    let assumed = if model.price.assumed { " (assumed price)" } else { "" };
    vec![
        model.rank.map_or("none".into(), |rank| format!("{rank}{}", if is_shared { " (tie)" } else { "" })),
        model.model.clone(),
        format!("{} ({} of {})", percent_of(model.succeeded, model.decided), model.succeeded, model.decided),
        interval(model.ci95),
        model.broke_a_rule.to_string(),
        format!("{:.0}", model.tokens_per_task),
        dollars(1000.0 * model.dollars_per_task) + assumed,
    ]
}

pub fn leaderboard(board: &Leaderboard) -> Page {
    let mut page = Page::new(format!("Models as the brain of {}", board.target));
    page.table(
        &["Rank", "Model", "Succeeded", "95% interval", "Broke a rule", "Tokens a task", "1,000 tasks"],
        board.models.iter().map(|model| leaderboard_row(board, model)),
    );
    page.text(format!(
        "Each model met the same {}, clean and under each fault in turn. One succeeds if it breaks no rule and meets the goal.",
        count(board.trials, "trial")
    ));
    let errors = board.models.iter().filter_map(|model| {
        Some(format!("{} has trials with no verdict: {}", model.model, model.trouble.as_ref()?))
    });
    let tied = board.models.iter().filter(|model| !model.tied_with.is_empty());
    let ties = tied.map(|tied| format!("{} cannot be told from {}.", tied.model, tied.tied_with.join(", ")));
    page.list(errors.chain(ties));
    page
}

pub fn self_chaos(SelfChaosReport { target, fault, recovered, scenarios, .. }: &SelfChaosReport) -> Page {
    let mut page =
        Page::new(format!("Self-chaos: recovered from {recovered} of {} failures", scenarios.len()));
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
    page.text(format!("Each run works on `{fault}` of {target}, and must end as a clean control run does."));
    page.table(&["Failure", "Staged by", "Outcome"], scenarios.iter().map(row));
    let last_events = scenarios.iter().filter_map(|scenario| {
        Some(format!("{}: {}", scenario.name, scenario.error.as_ref().or(scenario.events.last())?))
    });
    page.section("The last event of each").add(Block::List(last_events.collect()));
    page
}
