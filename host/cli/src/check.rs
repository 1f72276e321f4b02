//! `check`.

use std::path::PathBuf;

use anyhow::Result;
use bulwark_campaign::baseline::{BASELINE_FILE, Baseline};
use bulwark_campaign::guard;
use bulwark_campaign::red::Red;
use bulwark_core::limits::MAX_TEXT_FILE_BYTES;
use bulwark_core::{InputError, Target};
use bulwark_report::chat::Summary;
use bulwark_report::store::{RunId, Store};
use bulwark_report::{folder, junit, page, terminal};

use crate::delivery::{Notifier, Report};
use crate::session::{DEFAULT_TRIALS, Selection, Session};
use crate::{args, attack, disk};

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
    let (arena, commands) = (&session.arena, &session.commands);
    let read = |path: PathBuf| {
        let source = disk::text(&path, MAX_TEXT_FILE_BYTES)?;
        Baseline::read(&source, &arena.target.name).map(|baseline| (source.name.clone(), baseline))
    };
    let is_wanted = args.baseline.is_some() || arena.target.files.has(BASELINE_FILE);
    let baseline = path(args, &arena.target).filter(|_| is_wanted).map(read).transpose()?;
    let store = Store::create(&session.out)?;
    let checked = guard::check(arena, baseline.as_ref())?;
    session.print(&checked, |checked| terminal::check(checked, commands))?;
    let report = Report {
        command: id.command,
        json: folder::json(&checked)?,
        markdown: page::check(&checked, commands).markdown(),
        junit: junit::check(&checked, commands)?,
        summary: Summary::of_check(&checked),
    };
    let seed = baseline.map_or(0, |(_, baseline)| baseline.seed());
    session.save(
        &store,
        id,
        seed,
        &arena.original,
        report.files(),
        if checked.passed { "passed" } else { "failed" },
    )?;
    report.deliver(&session, &args.reports, &notifier)?;
    Ok(checked.passed)
}

/// Failing trials are no reason to refuse, since a baseline keeps an agent from getting worse than it is.
fn update_baseline(args: &args::Check) -> Result<bool> {
    let (id, attack) = (RunId::new("check"), &args.attack);
    let session =
        Session::open(&attack.run.common, Selection::of(attack, args.trials.unwrap_or(DEFAULT_TRIALS)))?;
    let (arena, store) = (&session.arena, Store::create(&session.out)?);
    let path = path(args, &arena.target).ok_or_else(|| {
        InputError::new("a built-in target has no folder to keep a baseline in")
            .hint("name a file with `--baseline`")
    })?;
    let (_, scorecard) = Red::attack(arena, attack.seed, session.trials(args.trials))?;
    let baseline = Baseline::of(&scorecard);
    session.print(&baseline, |_| String::new())?;
    session.save(
        &store,
        id,
        attack.seed,
        &arena.original,
        folder::for_chaos(&scorecard)?,
        attack::in_a_word(scorecard.held()),
    )?;
    disk::write(&path, folder::json(&baseline)?.as_bytes())?;
    session.mention(&format!("  Wrote {}; commit it\n", path.display()));
    Ok(true)
}
