//! Who proposes fixes: `--fixer`, and the entrants of `--tournament`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::limits::MAX_COMPETITORS;
use bulwark_core::Target;
use bulwark_core::fault::DefinedIn;
use bulwark_fix::blue::{CombinedFixer, FixMemory, FixSources, Fixer, ModelFixer, PlaybookFixer};
use bulwark_llm::{ModelClient, ModelConfig, ModelRole};
use bulwark_native::ModelCodePolicy;
use bulwark_report::terminal;

use crate::session::Session;
use crate::{args, model_code, outside};

pub enum Entrant {
    Playbook,
    /// The fixes of one file, or of one folder's files.
    Own(PathBuf),
    Model(Box<ModelConfig>),
}

/// Found before any trial, so that a missing key costs no time.
pub fn entrants(args: &args::Fix) -> Result<Vec<Entrant>, InputError> {
    let model = |name: Option<&str>| {
        outside::require_model(
            ModelRole::Blue,
            name.or(args.choice.model.as_deref()),
            &args.chaos.attack.run.common.outside,
        )
        .map(|model| Entrant::Model(model.into()))
    };
    if args.fixer == args::Fixer::Model {
        return Ok(vec![model(None)?]);
    }
    if args.tournament.is_empty() && args.choice.model.is_some() {
        return Err(InputError::new("`--model` is for a fixer that is a model").hint("add `--fixer model`"));
    }
    let is_repeat = |(index, name): (usize, &String)| args.tournament[..index].contains(name);
    if args.tournament.len() == 1
        || args.tournament.len() > MAX_COMPETITORS
        || args.tournament.iter().enumerate().any(is_repeat)
    {
        return Err(InputError::new(format!(
            "a tournament has from 2 to {MAX_COMPETITORS} entrants, all different"
        )));
    }
    let entrant = |name: &String| match name.as_str() {
        "playbook" => Ok(Entrant::Playbook),
        "model" => model(None),
        _ if name.ends_with(".toml") || name.ends_with(".wasm") || Path::new(name).is_dir() => {
            Ok(Entrant::Own(name.into()))
        }
        _ => model(Some(name)),
    };
    args.tournament.iter().map(entrant).collect()
}

pub fn playbooks(entrants: &[Entrant]) -> Vec<PathBuf> {
    entrants
        .iter()
        .filter_map(|entrant| if let Entrant::Own(path) = entrant { Some(path.clone()) } else { None })
        .collect()
}

/// The packs at `path` that offer a fix.
fn books_at(target: &Target, path: &Path) -> Result<Vec<DefinedIn>, InputError> {
    let is_there = |index: usize| {
        let pack = &target.packs[index];
        let place = pack.external_path.clone().or_else(|| Some(target.files.folder()?.join(&pack.file)));
        let real = place.and_then(|place| place.canonicalize().ok()).zip(path.canonicalize().ok());
        real.is_some_and(|(place, path)| place.starts_with(path))
    };
    let offered = target.candidates.iter().map(|candidate| candidate.provenance.clone());
    let books: Vec<_> =
        offered.filter(|book| matches!(book, DefinedIn::Pack(index) if is_there(*index))).collect();
    if books.is_empty() {
        Err(InputError::new(format!("{} offers no fix of its own", path.display())))
    } else {
        Ok(books)
    }
}

pub fn lineup(session: &Session, entrants: Vec<Entrant>, memory: FixMemory) -> Result<CombinedFixer<'_>> {
    let (runner, target) = (&session.runner, &session.runner.target);
    let may_edit =
        !(model_code::runs_natively(target)? && matches!(runner.model_code(), ModelCodePolicy::Refused));
    if entrants.iter().any(|entrant| matches!(entrant, Entrant::Model(_))) {
        match (target.agent.editable.is_empty(), may_edit) {
            (true, _) => terminal::note(
                "`editable` under [agent] lists no file, so the model can only configure fixes",
            ),
            (_, false) => terminal::note(
                "a patch to this agent would run outside Wasm, so without `--run-model-code` the model can only configure fixes",
            ),
            _ => {}
        }
    }
    let rivals = playbooks(&entrants)
        .iter()
        .map(|path| books_at(target, path))
        .collect::<Result<Vec<_>, _>>()?
        .concat();
    let playbook = |stock| PlaybookFixer { memory: memory.clone(), sources: stock };
    let fixer = |entrant| -> Result<Box<dyn Fixer>> {
        Ok(match entrant {
            Entrant::Playbook => Box::new(playbook(FixSources::AllBut(rivals.clone()))),
            Entrant::Own(path) => {
                Box::new(playbook(FixSources::Only(path.display().to_string(), books_at(target, &path)?)))
            }
            Entrant::Model(model) => Box::new(ModelFixer::new(
                runner,
                ModelClient::new(*model, ModelRole::Blue, session.ledger())?,
                may_edit,
            )),
        })
    };
    Ok(CombinedFixer {
        fixers: entrants.into_iter().map(fixer).collect::<Result<_>>()?,
        fallback: playbook(FixSources::default()),
    })
}
