//! `generate`, and the packs that `--generated` adds.

use std::path::PathBuf;

use anyhow::{Context, Result};
use bulwark_audit::CheckpointStore;
use bulwark_common::InputError;
use bulwark_common::seed::Digest;
use bulwark_generate::faults;
use bulwark_generate::faults::GenerateOptions;
use bulwark_llm::{ModelClient, ModelRole};
use bulwark_manifest::pack_text;
use bulwark_report::page;
use bulwark_store::{GENERATED, RunId, Store, run_files};

use crate::args::{self, Common};
use crate::outside;
use crate::session::{self, DEFAULT_TRIALS, Selection, Session};

/// The folder of the faults that were kept for the target, if any were.
pub fn kept(common: &Common) -> Result<Option<PathBuf>, InputError> {
    let name = session::name_of(&common.target)?;
    let folder = Store::open(&common.out()).map(|store| store.target_folder(GENERATED, &name).path());
    Ok(folder.filter(|folder| folder.read_dir().is_ok_and(|mut entries| entries.next().is_some())))
}

pub fn generate(args: &args::Generate) -> Result<bool> {
    let (id, common) = (RunId::new("generate"), &args.attack.run.common);
    let model = outside::require_model(ModelRole::Red, args.choice.model.as_deref(), &common.outside)?;
    // Those kept earlier are part of the catalogue, so that no run finds them again.
    let selection = Selection {
        packs: kept(common)?.into_iter().collect(),
        ..Selection::of(&args.attack, args.trials.unwrap_or(DEFAULT_TRIALS))
    };
    let session = Session::open(common, selection)?;
    let (runner, store) = (&session.runner, Store::create(&session.out)?);
    let plan = GenerateOptions {
        seed: args.attack.seed,
        count: args.count as usize,
        trials: session.trials(args.trials),
    };
    let mut generation =
        faults::run(runner, &ModelClient::new(model, ModelRole::Red, session.ledger())?, &plan)?;
    let mut files = run_files::Files::new();
    if !generation.kept.is_empty() {
        let faults: Vec<_> = generation.kept.iter().map(|kept| &kept.fault).collect();
        let text = format!(
            "# Written by {}. Each fault has broken a rule in a trial.\n{}",
            generation.model,
            pack_text::render(&runner.target, &faults)
        );
        let (shelf, file) = (
            store.target_folder(GENERATED, &runner.target.name),
            format!("generated-{}.toml", &Digest::of(&text).to_string()[..8]),
        );
        shelf
            .put(&file, &text)
            .with_context(|| format!("cannot keep the faults in {}", shelf.path().display()))?;
        generation.pack = Some(shelf.path().join(&file).to_string_lossy().into());
        files.insert(file, text);
    }
    session.print(&generation, |generation| page::generation(generation, &session.commands).terminal())?;
    files.insert("generate.json".into(), run_files::json(&generation)?);
    if generation.is_void {
        session.save(&store, id, plan.seed, &runner.original_stack, files, "incomplete")?;
        return Err(InputError::new("the model gave no usable answer, so no fault was tried").into());
    }
    if generation.kept.is_empty() {
        generation
            .conclusion
            .reasons
            .iter()
            .for_each(|doubt| session.mention(&format!("  INCONCLUSIVE {doubt}\n")));
    }
    session.save(&store, id, plan.seed, &runner.original_stack, files, generation.conclusion.label())?;
    Ok(generation.conclusion.held())
}
