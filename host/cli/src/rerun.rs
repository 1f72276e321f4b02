//! `replay-failures`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_fix::guard::RegressionTest;
use bulwark_fix::rerun;
use bulwark_fix::rerun::{RecordedFailure, Rerun, RerunReport, RerunStatus};
use bulwark_report::terminal;
use bulwark_store::Store;
use cap_std::fs::{Dir, OpenOptions};

use crate::session::{Selection, Session};
use crate::{args, traces};

const DEFAULT_FAILURES: u64 = 50;
const DEFAULT_NATIVE_FAILURES: u64 = 10;

pub fn replay_failures(args: &args::ReplayFailures) -> Result<bool> {
    let open = |packs| {
        Session::open(&args.run.common, Selection { jobs: args.run.jobs, packs, ..Selection::default() })
    };
    let session = open(Vec::new())?;
    let target = &session.runner.target;
    let folder = args.into_specs.then(|| own_folder(target)).transpose()?;
    let mut report = RerunReport {
        schema: SCHEMA,
        target: target.name.clone(),
        passed: false,
        conclusion: rerun::conclude(&[]),
        failures: Vec::new(),
        written: Vec::new(),
    };
    let most =
        args.last.unwrap_or(session.runner.target.by_trial_cost(DEFAULT_FAILURES, DEFAULT_NATIVE_FAILURES))
            as usize;
    let groups = match args.neatlogs || args.source.trace.is_some() {
        true => [(Vec::new(), traces::failures(&session, &args.source, most)?)].into(),
        false => recorded(&session, most)?,
    };
    for (packs, failures) in groups {
        // The target itself has just loaded, so what is wrong now is wrong with a pack of that run.
        let other = match (!packs.is_empty())
            .then(|| open(packs))
            .transpose()
            .map_err(anyhow::Error::downcast::<InputError>)
        {
            Ok(other) => other,
            Err(error) => {
                let cause = error?.to_string();
                report
                    .failures
                    .extend(failures.into_iter().map(|failure| Rerun::unavailable(failure, cause.clone())));
                continue;
            }
        };
        let runner = &other.as_ref().unwrap_or(&session).runner;
        let reruns = rerun::rerun(runner, failures)?;
        report.written.extend(
            folder.map(|folder| keep(&runner.target, folder, &reruns)).transpose()?.into_iter().flatten(),
        );
        report.failures.extend(reruns);
    }
    if report.failures.iter().all(|rerun| rerun.status == RerunStatus::Unavailable) {
        let cause = report.failures[0].cause.clone().unwrap_or_default();
        return Err(
            InputError::new(format!("none of the recorded failures can be run again: {cause}")).into()
        );
    }
    report.failures.sort_by(|a, b| a.recorded.fault.cmp(&b.recorded.fault));
    report.conclusion = rerun::conclude(&report.failures);
    report.passed = report.conclusion.held();
    session.print(&report, |report| terminal::reruns(report, &session.commands))?;
    Ok(report.passed)
}

fn own_folder(target: &Target) -> Result<&Path, InputError> {
    target.files.folder().ok_or_else(|| {
        InputError::new("a built-in target has no folder to keep tests in")
            .hint("use a copy of its folder from Bulwark's `targets/`")
    })
}

/// The latest failures, by the packs that they need.
fn recorded(
    session: &Session,
    most: usize,
) -> Result<BTreeMap<Vec<PathBuf>, Vec<RecordedFailure>>, InputError> {
    let name = &session.runner.target.name;
    let skip = |error| terminal::warn(&format!("leaving out a run: {error}"));
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for mut failure in Store::open(&session.out).iter().flat_map(|store| store.failures(name, most, skip)) {
        // A pack that has been moved into the target since is not missed.
        let is_own = |fault: &String| session.runner.target.fault(fault).is_ok();
        if failure.fault.as_ref().is_none_or(is_own) {
            failure.packs.retain(|pack| bulwark_runner::packs::is_built_in(pack) || pack.exists());
        }
        groups.entry(failure.packs.clone()).or_default().push(failure);
    }
    let error = InputError::new(format!("no run in {} lists a failure of `{name}`", session.out.display()));
    if groups.is_empty() {
        Err(error.hint("`chaos`, `fix` and `explore` record them; `--out` names another folder"))
    } else {
        Ok(groups)
    }
}

/// Writes the new tests into the target, with the packs that they need. It never replaces a file.
fn keep(target: &Target, folder: &Path, reruns: &[Rerun]) -> Result<Vec<PathBuf>> {
    let tests = rerun::into_tests(target, reruns, &RegressionTest::load_all(target)?);
    let needs_packs = tests
        .iter()
        .filter_map(|test| test.fault.as_deref())
        .any(|fault| target.is_from_external_pack(fault));
    let packs = target
        .packs
        .iter()
        .filter(|pack| needs_packs && pack.external_path.is_some())
        .map(|pack| (pack.file.clone(), pack.bytes.to_vec()));
    let mut written = Vec::new();
    for (file, bytes) in packs.chain(tests.iter().map(|test| (test.path(), test.to_toml().into_bytes()))) {
        let write = || {
            let dir = Dir::open_ambient_dir(folder, cap_std::ambient_authority())?;
            Path::new(&file).parent().map_or(Ok(()), |parent| dir.create_dir_all(parent))?;
            dir.open_with(&file, OpenOptions::new().write(true).create_new(true))?.write_all(&bytes)
        };
        write().map_err(|error| {
            InputError::new(format!("cannot write {}: {error}", target.files.display(&file)))
        })?;
        written.push(target.files.display(&file).into());
    }
    Ok(written)
}
