//! Loads the working tree and a base commit side by side, and runs the gate on them.

use std::mem::take;
use std::path::Path;

use anyhow::{Context, Result, bail};
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::limits::MAX_IMPORT_BYTES;
use bulwark_core::target::MANIFEST;
use bulwark_gate::{Alignment, GateDecision, GateOptions, Grader, Revision, prepare_sides};
use bulwark_import::tasks::{self, ImportedTasks};
use bulwark_llm::{ModelConfig, ModelRole};
use bulwark_publish::git::Repository;
use bulwark_report::chat::ChatSummary;
use bulwark_report::{junit, page};
use bulwark_store::{Headline, RunId, run_files};

use crate::builder::SessionBuilder;
use crate::delivery::{Delivery, Report};
use crate::examples::{self, Example};
use crate::options::SessionOptions;
use crate::{disk, machine, targets};

pub struct GateRun {
    /// The branch, tag or commit to compare with.
    pub base: String,
    pub pairs: Option<u64>,
    /// Tasks to use in place of the base's, already sampled and scrubbed.
    pub traffic: Option<ImportedTasks>,
    /// The model that marks answers, and how many pairs it marks.
    pub grader: Option<(ModelConfig, u64)>,
    /// Whether a warning fails the gate.
    pub strict: bool,
    pub delivery: Delivery,
}

/// Reads the tasks of a traffic file, and does not scrub them.
pub fn read_traffic(path: &Path) -> Result<ImportedTasks, InputError> {
    tasks::read(&path.display().to_string(), disk::read_stream(path, MAX_IMPORT_BYTES)?)
}

impl GateRun {
    /// Returns whether the change may be merged. An inconclusive gate is an error.
    pub fn run(self, mut options: SessionOptions, id: RunId) -> Result<bool> {
        let (name, files) = (&self.base, targets::find(&options.target)?);
        let built_in = InputError::new("a built-in target has no base to compare with")
            .hint("use a copy of its folder from Bulwark's `targets/`, in a git repository");
        let repository = Repository::discover(files.folder().ok_or(built_in)?)?;
        let unpacked = repository.unpack(name)?;
        if !repository.has_file(&unpacked.commit, MANIFEST) {
            let manifest = files.display(MANIFEST);
            let error =
                InputError::new(format!("`{name}` has no {manifest}, so there is nothing to compare with"));
            let hint = "merge the target first; until then `bulwark chaos` or `bulwark check` can judge it";
            bail!(error.hint(hint));
        }

        // The gate chooses the faults itself, since one that is named may be on one side only.
        let (faults, groups) = (take(&mut options.faults), take(&mut options.groups));
        // The base's files are in a folder that the user has never seen, so its errors must name it.
        let in_base = || format!("in the base, `{name}`");
        let mut builder = SessionBuilder::new(options)?;
        let mut change = builder.load(Some(files))?;
        let mut base = builder.load(Some(Files::open(&unpacked.folder)?)).with_context(in_base)?;
        let mounts = prepare_sides(&repository, &unpacked, &base, &change, &machine::own_program()?)?;
        let tasks = self.traffic.as_ref().map(|traffic| traffic.tasks.clone());
        let alignment = Alignment::align(&mut base, &mut change, tasks.clone());
        let base = builder.runner(base, mounts).with_context(in_base)?;
        let session = builder.finish(change)?;
        if base.target.has_virtual_time() != session.runner.target.has_virtual_time()
            && base.target.native.is_some()
            && session.runner.target.native.is_some()
        {
            let error =
                InputError::new("only one side can run in virtual time, so their trials cannot be compared");
            return Err(error.hint("add `--real-time`").into());
        }

        let (store, target) = (session.create_store()?, &session.runner.target);
        let workdir = target.agent.workdir.as_deref().unwrap_or(".");
        let options = GateOptions {
            base: Revision { name: name.clone(), commit: unpacked.commit.clone() },
            seed: session.options.seed,
            pairs: session.trials(self.pairs),
            faults,
            groups,
            has_traffic: tasks.is_some(),
            skipped_traffic_warning: self.traffic.and_then(|traffic| traffic.left_out),
            allow_live_calls: !session.options.offline && (session.options.live || !target.is_sandboxed()),
            changed_files: repository.changed_lines(&unpacked.commit, &[".", workdir])?,
            trend: store.gate_trend(&target.name),
            grader: match self.grader {
                Some((model, pairs)) => {
                    Some(Grader { client: session.client(model, ModelRole::Grader)?, pairs: pairs as usize })
                }
                None => None,
            },
        };
        let result = bulwark_gate::run(&base, &session.runner, alignment, options)?;

        let mut commands = session.commands.clone();
        let tasks_file = store.run_folder(&id.name).join(run_files::TASKS);
        commands.traffic = tasks.is_some().then(|| tasks_file.to_string_lossy().into());
        let page = page::gate(&result, &commands);
        session.print(&result, |_| page.terminal())?;
        let report = Report {
            command: id.command,
            json: run_files::json(&result)?,
            markdown: page.markdown(),
            junit: junit::gate(&result, &commands, self.strict)?,
            summary: ChatSummary::of_gate(&result),
        };
        let mut files = report.files();
        files.extend(tasks.map(|sample| (run_files::TASKS.into(), tasks::to_lines(&sample))));
        let linked = result.worse_trials().chain(result.leads.iter().map(|lead| &lead.example));
        let linked = linked.map(|trial| Example::new(trial.fault.as_ref(), trial.seed));
        examples::keep(&session.runner, &session.progress.journal, linked);
        let step = page::next_step::after_gate(&result, &commands);
        session.save_with_next_step(&store, id, files, Headline::new(result.verdict.name()), step)?;
        self.delivery.send(&report, target)?;
        if result.verdict == GateDecision::Inconclusive {
            bail!(InputError::new(format!("the gate is inconclusive. {}", result.conclusion.reasons[0])));
        }
        Ok(result.conclusion.held() && !(self.strict && result.verdict == GateDecision::Warning))
    }
}
