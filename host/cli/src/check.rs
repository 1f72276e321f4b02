//! `check`.

use std::path::PathBuf;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_core::Target;
use bulwark_core::conclusion::ConclusionStatus;
use bulwark_core::target::BASELINE_FILE;
use bulwark_fix::baseline::Baseline;
use bulwark_fix::guard;
use bulwark_fix::guard::RegressionTest;
use bulwark_manifest::criteria::Criteria;
use bulwark_red::Red;
use bulwark_report::chat::ChatSummary;
use bulwark_report::{junit, page, run_folder, terminal};
use bulwark_store::{RunId, Store, run_files};

use crate::delivery::{Notifier, Report};
use crate::session::{DEFAULT_TRIALS, Selection, Session};
use crate::{args, disk};

/// The file that `--baseline` names, or else the target's own, unless it is built in.
fn path(args: &args::Check, target: &Target) -> Option<PathBuf> {
    args.baseline
        .clone()
        .or_else(|| target.files.folder().map(|_| target.files.display(BASELINE_FILE).into()))
}

pub fn check(args: &args::Check) -> Result<bool> {
    if args.update_baseline {
        return update_baseline(args);
    }
    let (id, notifier) = (RunId::new("check"), Notifier::new(&args.reports.notify)?);
    let session = Session::open(&args.attack.run.common, Selection::of(&args.attack, 0))?;
    let (runner, commands) = (&session.runner, &session.commands);
    let read = |path: PathBuf| {
        let source = disk::text(&path, MAX_TEXT_FILE_BYTES)?;
        Baseline::read(&source, &runner.target.name).map(|baseline| (source.name.clone(), baseline))
    };
    let is_wanted = args.baseline.is_some() || runner.target.files.has(BASELINE_FILE);
    let mut baseline = path(args, &runner.target).filter(|_| is_wanted).map(read).transpose()?;
    if args.accept_edits {
        accept_edits(
            &session,
            path(args, &runner.target).zip(baseline.as_mut().map(|(_, baseline)| baseline)),
        )?;
    }
    let store = Store::create(&session.out)?;
    let checked = guard::check(runner, baseline.as_ref())?;
    session.print(&checked, |checked| terminal::check(checked, commands))?;
    let report = Report {
        command: id.command,
        json: run_files::json(&checked)?,
        markdown: page::check(&checked, commands).markdown(),
        junit: junit::check(&checked, commands)?,
        summary: ChatSummary::of_check(&checked),
    };
    let seed = baseline.map_or(0, |(_, baseline)| baseline.seed());
    session.save(
        &store,
        id,
        seed,
        &runner.original_stack,
        report.files(),
        match checked.conclusion.status {
            ConclusionStatus::Held => "passed",
            ConclusionStatus::Failed => "failed",
            ConclusionStatus::Inconclusive => checked.conclusion.label(),
        },
    )?;
    report.deliver(&session, &args.reports, &notifier)?;
    Ok(checked.passed)
}

/// Writes into the tests and the baseline that they are judged by the target as it stands.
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
    for (path, text) in files {
        disk::write(&path, text.as_bytes())?;
        session.mention(&format!("  Wrote {}; commit it\n", path.display()));
    }
    Ok(())
}

/// Failing trials are no reason to refuse, since a baseline keeps an agent from getting worse than it is.
fn update_baseline(args: &args::Check) -> Result<bool> {
    let (id, attack) = (RunId::new("check"), &args.attack);
    let session =
        Session::open(&attack.run.common, Selection::of(attack, args.trials.unwrap_or(DEFAULT_TRIALS)))?;
    let (runner, store) = (&session.runner, Store::create(&session.out)?);
    let path = path(args, &runner.target).ok_or_else(|| {
        InputError::new("a built-in target has no folder to keep a baseline in")
            .hint("name a file with `--baseline`")
    })?;
    let (_, scorecard) = Red::attack(runner, attack.seed, session.trials(args.trials))?;
    let baseline = Baseline::of(&scorecard);
    session.print(&baseline, |_| String::new())?;
    session.save(
        &store,
        id,
        attack.seed,
        &runner.original_stack,
        run_folder::for_chaos(&scorecard)?,
        scorecard.label(),
    )?;
    disk::write(&path, run_files::json(&baseline)?.as_bytes())?;
    session.mention(&format!("  Wrote {}; commit it\n", path.display()));
    Ok(true)
}
