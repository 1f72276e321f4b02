//! Runs one seed again: once, or before and after a run's fixes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_report::terminal;
use bulwark_report::timeline::{FinishedTrial, ReplayDiff, ReplayReport};
use bulwark_runner::{LoadedStack, Stack, TrialSpec, check_clean_trial, gap_error};
use bulwark_store::{Store, StoredFix};

use crate::builder::SessionBuilder;
use crate::options::SessionOptions;
use crate::session::Session;
use crate::{gate, stores, targets};

const DEFAULT_NATIVE_TRIES: u64 = 3;

/// Replays the seed of its options, under their one fault if they have one.
pub struct Replayer {
    session: Session,
    /// The parts of the fault to use, whatever the seed picks.
    parts: Vec<String>,
    /// The `fix` run whose fixes to use: its name, its folder in any store, or `latest`.
    run: Option<PathBuf>,
}

fn verdict(replay: &ReplayReport) -> Result<bool> {
    let Some(gap) = &replay.gap else { return Ok(replay.conclusion.held()) };
    bail!(gap_error("the trial has no verdict", gap))
}

impl Replayer {
    pub fn open(
        options: SessionOptions,
        parts: Vec<String>,
        run: Option<PathBuf>,
        traffic: Option<&Path>,
    ) -> Result<Self> {
        let builder = SessionBuilder::new(options.clone())?;
        let mut target = builder.load(Some(targets::find(&options.target)?))?;
        if let Some(path) = traffic {
            target.tasks = gate::read_traffic(path)?.tasks;
        }
        Ok(Self { session: builder.finish(target)?, parts, run })
    }

    fn run_trial(&self, stack: &LoadedStack) -> Result<ReplayReport> {
        let Session { runner, options, .. } = &self.session;
        let (fault, seed) = (options.faults.first().map(String::as_str), options.seed);
        let loaded = fault.map(|name| runner.load_fault(name, &self.parts)).transpose()?;
        let (trace, verdict) = runner.run_trial(TrialSpec { stack, fault: loaded.as_ref() }, seed)?;
        if fault.is_none() && self.run.is_none() {
            check_clean_trial(&runner.target, &trace, &verdict)?;
        }
        let edits = stack.config.edits.keys().map(|path| format!("an edit to {path}"));
        let fixes = stack.config.fixes.iter().map(|fix| fix.label().into()).chain(edits).collect();
        Ok(ReplayReport::new(&runner.target, FinishedTrial { fault, seed, fixes, trace, verdict }))
    }

    fn latest_run(&self, is_wanted: impl Fn(&StoredFix) -> bool) -> Option<StoredFix> {
        Store::open(self.session.options.out())?.fix_runs(&self.session.runner.target).find(is_wanted)
    }

    fn no_fixes(&self) -> InputError {
        let out = self.session.options.out().display();
        InputError::new(format!("no run in {out} has fixes for this manifest"))
            .hint("run `bulwark fix` first, or name a run with `--run`")
    }

    fn named_run(&self, run: &Path) -> Result<StoredFix, InputError> {
        if !run.is_dir() {
            stores::open(self.session.options.out())?;
        }
        if run == Path::new("latest") {
            return self.latest_run(|_| true).ok_or_else(|| self.no_fixes());
        }
        let folder = run.canonicalize().ok().filter(|folder| folder.is_dir());
        let root = folder.as_ref().and_then(|folder| folder.ancestors().nth(2));
        let root = root.unwrap_or(self.session.options.out());
        let no_runs = InputError::new(format!("there are no runs in {}", root.display()))
            .hint("run `bulwark fix` first, or name another folder with `--out`");
        let name = folder.as_deref().unwrap_or(run).file_name().unwrap_or_default();
        Store::open(root).ok_or(no_runs)?.fix_run(&name.to_string_lossy())
    }

    /// Loads a run's fixes, and warns of what has changed since: a seed repeats only on the same components.
    fn load_fixes(&self, StoredFix { record, stack }: StoredFix) -> Result<Arc<LoadedStack>> {
        let (runner, target) = (&self.session.runner, &self.session.runner.target);
        if record.target != target.name {
            let (id, other, name) = (record.id, record.target, &target.name);
            bail!(InputError::new(format!("the run `{id}` is of the target `{other}`, not `{name}`")));
        }
        let stack = runner.load_stack(stack)?;
        let warn = |what: &str| {
            terminal::warn(&format!(
                "{what} has changed since that run, so this trial may differ from the one it saw"
            ))
        };
        let digests = runner.component_digests(&stack);
        for (file, digest) in &record.components {
            if digests.get(file).is_some_and(|now| now != digest) {
                warn(file);
            }
        }
        if record.manifest != target.digest() {
            warn("the manifest");
        } else if !record.fingerprint.matches(runner.fingerprint()) {
            warn("a file of the target");
        }
        if record.engine != bulwark_sim::ENGINE {
            warn("the engine");
        }
        Ok(stack)
    }

    /// Runs the seed `tries` times, and shows the first try that fails.
    pub fn replay(&self, tries: Option<u64>) -> Result<bool> {
        let Session { runner, options, .. } = &self.session;
        let stack = match &self.run {
            Some(run) => self.load_fixes(self.named_run(run)?)?,
            None => runner.original_stack.clone(),
        };
        // The first trial also shows whether a native agent repeats.
        let mut shown = self.run_trial(&stack)?;
        let needs_one_try = options.faults.is_empty() || runner.target.is_repeatable();
        let tries = tries.unwrap_or(if needs_one_try { 1 } else { DEFAULT_NATIVE_TRIES });
        let mut reproduced = shown.reproduced;
        for _ in 1..tries {
            let again = self.run_trial(&stack)?;
            reproduced += again.reproduced;
            if let Some((one, other)) = shown.digest.zip(again.digest) {
                runner.compare_repeats(one, other);
            }
            if (again.reproduced, !again.passed) > (shown.reproduced, !shown.passed) {
                shown = again;
            }
        }
        let hermetic = runner.target.is_repeatable();
        let replay =
            ReplayReport { tries, reproduced, hermetic, digest: shown.digest.filter(|_| hermetic), ..shown };
        self.session.print(&replay, terminal::replay)?;
        verdict(&replay)
    }

    /// Shows the seed without a run's fixes and with them. With no such run, it uses the target's own fixes.
    pub fn diff(&self) -> Result<bool> {
        let runner = &self.session.runner;
        let (original, manifest) = (runner.original_stack.clone(), runner.target.digest());
        let run = match &self.run {
            Some(run) => Some(self.named_run(run)?),
            None => self.latest_run(|run| run.record.manifest == manifest && run.stack != original.config),
        };
        let (before, after) = match run {
            Some(run) if run.stack != original.config => (original, self.load_fixes(run)?),
            _ if runner.target.fixes.is_empty() => bail!(self.no_fixes()),
            _ => (runner.load_stack(Stack::default())?, original),
        };
        let diff = ReplayDiff::new(self.run_trial(&before)?, self.run_trial(&after)?);
        self.session.print(&diff, terminal::diff)?;
        verdict(&diff.after)
    }
}
