//! `gate`.

mod sides;

use std::path::Path;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::limits::MAX_IMPORT_BYTES;
use bulwark_core::target::MANIFEST;
use bulwark_gate::{Alignment, GateDecision, GateOptions, Grader, Revision};
use bulwark_import::tasks;
use bulwark_import::tasks::ImportedTasks;
use bulwark_llm::{ModelClient, ModelRole};
use bulwark_publish::git::Repository;
use bulwark_report::chat::ChatSummary;
use bulwark_report::command::SuggestedCommands;
use bulwark_report::{junit, page};
use bulwark_store::{RunId, Store, run_files};

use crate::delivery::{Notifier, Report};
use crate::opening::Opening;
use crate::session::{self, DEFAULT_TRIALS, Selection};
use crate::{args, disk, outside};

/// Not scrubbed.
pub fn read_traffic(path: &Path) -> Result<ImportedTasks, InputError> {
    tasks::read(&path.display().to_string(), disk::drain(path, MAX_IMPORT_BYTES)?)
}

/// Says that an error is in the base, whose files are in a folder that the user has never seen.
fn in_the_base(name: &str, error: anyhow::Error) -> anyhow::Error {
    error.context(format!("in the base, `{name}`"))
}

pub fn gate(args: &args::Gate) -> Result<bool> {
    let (id, notifier, attack) = (RunId::new("gate"), Notifier::new(&args.reports.notify)?, &args.attack);
    let (common, sample) = (&attack.run.common, |all| {
        tasks::sample(all, args.sample as usize, attack.seed, &args.keep, &args.scrub)
    });
    let read = args.traffic.as_deref().map(read_traffic).transpose()?;
    let left_out = read.as_ref().and_then(|read| read.left_out.clone());
    let traffic = read.map(|read| sample(read.tasks));
    let grader = args
        .grade
        .map(|_| outside::require_model(ModelRole::Grader, args.choice.model.as_deref(), &common.outside))
        .transpose()?;
    let files = session::find(&common.target)?;
    let repository = Repository::discover(
        files.folder().ok_or_else(|| InputError::new("a built-in target has no base to compare with"))?,
    )?;
    let unpacked = repository.unpack(&args.base)?;
    if !repository.has_file(&unpacked.commit, MANIFEST) {
        let error = InputError::new(format!(
            "`{}` has no {}, so there is nothing to compare with",
            args.base,
            files.display(MANIFEST)
        ));
        return Err(error
            .hint("merge the target first; until then `bulwark chaos` or `bulwark check` can judge it")
            .into());
    }

    // The gate chooses the faults itself, since one that is named may be on one side only.
    let selection = Selection {
        jobs: attack.run.jobs,
        trials: args.trials.unwrap_or(DEFAULT_TRIALS),
        ..Selection::default()
    };
    let mut opening = Opening::new(common, selection)?;
    let mut change = opening.load(Some(files))?;
    let mut base =
        opening.load(Some(Files::open(&unpacked.folder)?)).map_err(|error| in_the_base(&args.base, error))?;
    let mounts = sides::prepare(&repository, &unpacked, &base, &change)?;
    let terms = Alignment::align(&mut base, &mut change, traffic.clone());
    let base = opening.runner(base, mounts).map_err(|error| in_the_base(&args.base, error))?;
    let session = opening.session(change)?;
    let (change, store) = (&session.runner, Store::create(&session.out)?);

    let plan = GateOptions {
        base: Revision { name: args.base.clone(), commit: unpacked.commit.clone() },
        seed: attack.seed,
        pairs: session.trials(args.trials),
        faults: attack.faults.clone(),
        groups: attack.groups(),
        has_traffic: traffic.is_some(),
        skipped_traffic_warning: left_out,
        allow_live_calls: !common.outside.offline && (common.outside.live || !change.target.is_sandboxed()),
        changed_files: repository
            .changed_lines(&unpacked.commit, &[".", change.target.agent.workdir.as_deref().unwrap_or(".")])?,
        trend: store.gate_trend(&change.target.name),
        grader: grader
            .map(|model| ModelClient::new(model, ModelRole::Grader, session.ledger()))
            .transpose()?
            .zip(args.grade)
            .map(|(client, pairs)| Grader { client, pairs: pairs as usize }),
    };
    let gated = bulwark_gate::run(&base, change, terms, plan)?;

    let kept =
        traffic.as_ref().map(|_| store.run_folder(&id.name).join(run_files::TASKS).to_string_lossy().into());
    let commands = SuggestedCommands { traffic: kept, ..session.commands.clone() };
    let page = page::gate(&gated, &commands);
    session.print(&gated, |_| page.terminal())?;
    let report = Report {
        command: id.command,
        json: run_files::json(&gated)?,
        markdown: page.markdown(),
        junit: junit::gate(&gated, &commands, args.strict)?,
        summary: ChatSummary::of_gate(&gated),
    };
    let mut files = report.files();
    files.extend(traffic.map(|sample| (run_files::TASKS.into(), tasks::to_lines(&sample))));
    session.save(&store, id, attack.seed, &change.original_stack, files, gated.verdict.name())?;
    report.deliver(&session, &args.reports, &notifier)?;
    if gated.verdict == GateDecision::Inconclusive {
        return Err(
            InputError::new(format!("the gate is inconclusive. {}", gated.conclusion.reasons[0])).into()
        );
    }
    Ok(gated.conclusion.held() && !(args.strict && gated.verdict == GateDecision::Warning))
}
