//! Runs recorded failures again, and keeps them as regression tests.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_fix::guard::RegressionTest;
use bulwark_fix::rerun::{self, RecordedFailure, Rerun, RerunReport, RerunStatus};
use bulwark_report::terminal;
use bulwark_runner::packs;
use cap_std::fs::{Dir, OpenOptions};

use crate::options::SessionOptions;
use crate::session::Session;
use crate::stores;
use crate::traces::TraceSource;

const DEFAULT_FAILURES: u64 = 50;
const DEFAULT_NATIVE_FAILURES: u64 = 10;

/// Failures, by the packs that they need.
type Groups = BTreeMap<Vec<PathBuf>, Vec<RecordedFailure>>;

/// Reruns the `last` failures of the trace, or else of the stored runs. Returns whether they now pass.
pub fn run(
    session: &Session,
    last: Option<u64>,
    trace: Option<TraceSource>,
    writes_tests: bool,
) -> Result<bool> {
    let target = &session.runner.target;
    let folder = target.files.folder().filter(|_| writes_tests);
    if writes_tests && folder.is_none() {
        let error = InputError::new("a built-in target has no folder to keep tests in");
        bail!(error.hint("use a copy of its folder from Bulwark's `targets/`"));
    }
    let most = last.unwrap_or(target.by_trial_cost(DEFAULT_FAILURES, DEFAULT_NATIVE_FAILURES)) as usize;
    let groups = match trace {
        Some(trace) => traced_failures(session, trace, most)?,
        None => stored_failures(session, most)?,
    };
    let (mut failures, mut written) = (Vec::new(), Vec::new());
    for (extra_packs, group) in groups {
        let options = SessionOptions { extra_packs, ..session.options.clone() };
        let with_packs = match (!options.extra_packs.is_empty()).then(|| Session::open(options)).transpose() {
            Ok(with_packs) => with_packs,
            // The target itself has just loaded, so what is wrong now is wrong with a pack of that run.
            Err(error) => {
                let cause = error.downcast::<InputError>()?.to_string();
                failures.extend(group.into_iter().map(|failure| Rerun::unavailable(failure, cause.clone())));
                continue;
            }
        };
        let runner = &with_packs.as_ref().unwrap_or(session).runner;
        let reruns = rerun::rerun(runner, group)?;
        if let Some(folder) = folder {
            written.extend(write_tests(&runner.target, folder, &reruns)?);
        }
        failures.extend(reruns);
    }
    if failures.iter().all(|rerun| rerun.status == RerunStatus::Unavailable) {
        let cause = failures[0].cause.clone().unwrap_or_default();
        bail!(InputError::new(format!("none of the recorded failures can be run again: {cause}")));
    }
    failures.sort_by(|a, b| a.recorded.fault.cmp(&b.recorded.fault));
    let conclusion = rerun::conclude(&failures);
    let (target, passed) = (target.name.clone(), conclusion.held());
    let report = RerunReport { schema: SCHEMA, target, passed, conclusion, failures, written };
    session.print(&report, |report| terminal::reruns(report, &session.commands))?;
    Ok(passed)
}

fn traced_failures(session: &Session, source: TraceSource, most: usize) -> Result<Groups> {
    let name = &session.runner.target.name;
    let trace = source.fetch(session.options.out(), || Ok(name.clone()))?;
    let id = trace.trace_id.clone();
    if trace.target.as_ref() != Some(name) {
        bail!(InputError::new(format!("the trace {id} is not from a run of `{name}`")));
    }
    let failures: Vec<_> = trace.replayable_failures().take(most).collect();
    if failures.is_empty() {
        bail!(InputError::new(format!("the trace {id} holds no failure of the target as it stood")));
    }
    Ok([(Vec::new(), failures)].into())
}

fn stored_failures(session: &Session, most: usize) -> Result<Groups> {
    let (out, target, name) = (session.options.out(), &session.runner.target, &session.runner.target.name);
    let skip = |error| terminal::warn(&format!("leaving out a run: {error}"));
    let mut groups = Groups::new();
    for mut failure in stores::open(out)?.iter().flat_map(|store| store.failures(name, most, skip)) {
        // A pack that has been moved into the target since is not missed.
        if failure.fault.as_ref().is_none_or(|fault| target.fault(fault).is_ok()) {
            failure.packs.retain(|pack| packs::is_built_in(pack) || pack.exists());
        }
        groups.entry(failure.packs.clone()).or_default().push(failure);
    }
    if groups.is_empty() {
        let error = InputError::new(format!("no run in {} lists a failure of `{name}`", out.display()));
        bail!(error.hint("`chaos`, `fix` and `explore` record them; `--out` names another folder"));
    }
    Ok(groups)
}

/// Writes the new tests into the target, with the packs that they need. It never replaces a file.
fn write_tests(target: &Target, folder: &Path, reruns: &[Rerun]) -> Result<Vec<PathBuf>> {
    let tests = rerun::into_tests(target, reruns, &RegressionTest::load_all(target)?);
    let mut faults = tests.iter().filter_map(|test| test.fault.as_deref());
    let needs_packs = faults.any(|fault| target.is_from_external_pack(fault));
    let packs = target.packs.iter().filter(|pack| needs_packs && pack.external_path.is_some());
    let packs = packs.map(|pack| (pack.file.clone(), pack.bytes.to_vec()));
    let mut written = Vec::new();
    for (file, bytes) in packs.chain(tests.iter().map(|test| (test.path(), test.to_toml().into_bytes()))) {
        let write = || {
            let dir = Dir::open_ambient_dir(folder, cap_std::ambient_authority())?;
            Path::new(&file).parent().map_or(Ok(()), |parent| dir.create_dir_all(parent))?;
            dir.open_with(&file, OpenOptions::new().write(true).create_new(true))?.write_all(&bytes)
        };
        let path = target.files.display(&file);
        write().map_err(|error| InputError::new(format!("cannot write {path}: {error}")))?;
        written.push(path.into());
    }
    Ok(written)
}
