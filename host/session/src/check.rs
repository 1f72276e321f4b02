//! Runs a target's regression tests, and keeps its baseline.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_core::Target;
use bulwark_core::conclusion::ConclusionStatus;
use bulwark_core::target::BASELINE_FILE;
use bulwark_fix::baseline::{Baseline, ScoreChange};
use bulwark_fix::guard::{self, CheckReport, RegressionTest};
use bulwark_manifest::criteria::Criteria;
use bulwark_red::Red;
use bulwark_report::chat::ChatSummary;
use bulwark_report::page::next_step;
use bulwark_report::{junit, page, terminal};
use bulwark_store::{Headline, RunId, run_files};

use crate::delivery::{Delivery, Report};
use crate::examples::{self, Example};
use crate::session::Session;
use crate::{attack, disk};

/// Returns the file that the user named, or else the target's own, unless the target is built in.
fn baseline_path(named: Option<PathBuf>, target: &Target) -> Option<PathBuf> {
    named.or_else(|| target.files.folder().map(|_| target.files.display(BASELINE_FILE).into()))
}

fn write_to_commit(session: &Session, path: &Path, text: &str) -> Result<()> {
    disk::write(path, text)?;
    session.mention(&format!("  Wrote {}; commit it\n", path.display()));
    Ok(())
}

pub fn run(
    mut session: Session,
    id: RunId,
    file: Option<PathBuf>,
    accepts_edits: bool,
    delivery: &Delivery,
) -> Result<bool> {
    let target = &session.runner.target;
    let has_baseline = file.is_some() || target.files.has(BASELINE_FILE);
    let path = baseline_path(file, target).filter(|_| has_baseline);
    let mut baseline = None;
    if let Some(path) = &path {
        let source = disk::read_text(path, MAX_TEXT_FILE_BYTES)?;
        baseline = Some((source.name.clone(), Baseline::read(&source, &target.name)?));
    }
    if accepts_edits {
        accept_edits(&session, path.zip(baseline.as_mut().map(|(_, baseline)| baseline)))?;
    }
    session.options.seed = baseline.as_ref().map_or(0, |(_, baseline)| baseline.seed());
    let (store, commands) = (session.create_store()?, &session.commands);
    let result = guard::check(&session.runner, baseline.as_ref())?;
    session.print(&result, |result| terminal::check(result, commands))?;
    let report = Report {
        command: id.command,
        json: run_files::json(&result)?,
        markdown: page::check(&result, commands).markdown(),
        junit: junit::check(&result, commands)?,
        summary: ChatSummary::of_check(&result),
    };
    let verdict = match result.conclusion.status {
        ConclusionStatus::Held => "passed",
        ConclusionStatus::Failed => "failed",
        ConclusionStatus::Inconclusive => result.conclusion.label(),
    };
    examples::keep(&session.runner, &session.progress.journal, examples_of(&result));
    let headline = Headline::new(verdict).with_check(&result, &Criteria::with_all_faults(target));
    let step = next_step::after_check(&result, commands);
    session.save_with_next_step(&store, id, report.files(), headline, step)?;
    delivery.send(&report, target)?;
    Ok(result.passed)
}

/// Lists a trial for each test that fails, and for each score that is lower than the baseline's.
fn examples_of(report: &CheckReport) -> impl Iterator<Item = Example<'_>> {
    let tests = report.tests.iter().filter_map(|test| {
        let first = test.failures.first()?;
        Some(Example { parts: &first.parts, ..Example::new(test.fault.as_ref(), first.seed) })
    });
    let scores = report.baseline.iter().flat_map(|compared| &compared.scores);
    let lower = scores.filter(|score| matches!(score.status, ScoreChange::Dropped | ScoreChange::Noise));
    tests.chain(lower.filter_map(|score| Some(Example::new(score.fault.as_ref(), score.seed?))))
}

/// Records in the tests and the baseline that the target's present rules and faults judge them.
fn accept_edits(session: &Session, baseline: Option<(PathBuf, &mut Baseline)>) -> Result<()> {
    let target = &session.runner.target;
    let (now, mut files) = (Criteria::with_all_faults(target), Vec::new());
    for (file, mut test) in RegressionTest::load_all(target)? {
        if !test.changed_criteria(target, &now).is_empty() {
            test.accept_edits(target);
            files.push((PathBuf::from(target.files.display(&file)), test.to_toml()));
        }
    }
    if let Some((path, baseline)) = baseline
        && baseline.accept_edits(target)
    {
        files.push((path, run_files::json(baseline)?));
    }
    files.iter().try_for_each(|(path, text)| write_to_commit(session, path, text))
}

/// Attacks the target and writes its figures, even if trials fail: a baseline only keeps it from getting worse.
pub fn update_baseline(session: &Session, id: RunId, file: Option<PathBuf>, trials: u64) -> Result<()> {
    let store = session.create_store()?;
    let Some(path) = baseline_path(file, &session.runner.target) else {
        let error = InputError::new("a built-in target has no folder to keep a baseline in");
        bail!(error.hint("name a file with `--baseline`"));
    };
    let (_, scorecard) = Red::attack(&session.runner, session.options.seed, trials)?;
    let baseline = Baseline::of(&scorecard);
    session.print(&baseline, |_| String::new())?;
    attack::save(session, &store, id, &scorecard, None)?;
    write_to_commit(session, &path, &run_files::json(&baseline)?)
}
