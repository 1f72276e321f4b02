//! Who proposes fixes: the playbook, a model, a program, or the entrants of a tournament.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_common::limits::MAX_COMPETITORS;
use bulwark_core::Target;
use bulwark_core::fault::DefinedIn;
use bulwark_fix::blue::{
    CombinedFixer, CommandFixer, FixMemory, FixSources, Fixer, FixerCommand, ModelFixer, PlaybookFixer,
};
use bulwark_llm::{ModelConfig, ModelRole};
use bulwark_native::ModelCodePolicy;
use bulwark_report::terminal::note;
use itertools::Itertools;

use crate::model_code;
use crate::options::SessionOptions;
use crate::session::Session;

pub enum FixerChoice {
    Playbook,
    /// The fixes of one file, or of one folder's files.
    File(PathBuf),
    Model(Box<ModelConfig>),
    Command(FixerCommand),
}

impl FixerChoice {
    /// Finds Blue's model. Call it before any trial, so that a missing key costs no time.
    pub fn model(options: &SessionOptions, name: Option<&str>) -> Result<Self, InputError> {
        Ok(Self::Model(options.require_model(ModelRole::Blue, name)?.into()))
    }

    /// Finds the program that the words start. It will run in another folder, so its path is made absolute.
    pub fn command(words: &[String]) -> Result<Self, InputError> {
        let Some((name, arguments)) = words.split_first() else {
            let error = InputError::new("`--fixer command` needs a program");
            return Err(error.hint("name it last, as in `--fixer command -- PROGRAM ARGUMENT...`"));
        };
        let program = which::which(name).ok().and_then(|found| std::path::absolute(found).ok());
        let program = program.ok_or_else(|| {
            InputError::new(format!("cannot find a program `{name}` to run"))
                .hint("put it on PATH, or give its path after `--`")
        })?;
        Ok(Self::Command(FixerCommand { program, arguments: arguments.into() }))
    }

    /// Reads the names of a tournament's entrants. No names mean no tournament.
    pub fn tournament(
        options: &SessionOptions,
        names: &[String],
        model: Option<&str>,
    ) -> Result<Vec<Self>, InputError> {
        if names.len() == 1 || names.len() > MAX_COMPETITORS || !names.iter().all_unique() {
            let message = format!("a tournament has from 2 to {MAX_COMPETITORS} entrants, all different");
            return Err(InputError::new(message));
        }
        let is_path =
            |name: &str| name.ends_with(".toml") || name.ends_with(".wasm") || Path::new(name).is_dir();
        let choose = |name: &String| match name.as_str() {
            "playbook" => Ok(Self::Playbook),
            "model" => Self::model(options, model),
            _ if is_path(name) => Ok(Self::File(name.into())),
            _ => Self::model(options, Some(name)),
        };
        names.iter().map(choose).collect()
    }

    pub fn file(&self) -> Option<PathBuf> {
        if let Self::File(path) = self { Some(path.clone()) } else { None }
    }
}

/// Lists the packs at `path` that offer a fix.
fn playbooks_at(target: &Target, path: &Path) -> Result<Vec<DefinedIn>, InputError> {
    let is_there = |index: usize| {
        let pack = &target.packs[index];
        let place = pack.external_path.clone().or_else(|| Some(target.files.folder()?.join(&pack.file)));
        let real = place.and_then(|place| place.canonicalize().ok()).zip(path.canonicalize().ok());
        real.is_some_and(|(place, path)| place.starts_with(path))
    };
    let offered = target.candidates.iter().map(|candidate| candidate.provenance.clone());
    let playbooks: Vec<_> =
        offered.filter(|origin| matches!(origin, DefinedIn::Pack(index) if is_there(*index))).collect();
    if playbooks.is_empty() {
        return Err(InputError::new(format!("{} offers no fix of its own", path.display()))
            .hint("a playbook lists its fixes as [[candidates]]"));
    }
    Ok(playbooks)
}

/// Makes one fixer of the choices, with the playbook as its fallback.
pub fn combine(session: &Session, choices: Vec<FixerChoice>, memory: FixMemory) -> Result<CombinedFixer<'_>> {
    let (runner, target) = (&session.runner, &session.runner.target);
    let may_edit =
        !(model_code::runs_natively(target)? && matches!(runner.model_code(), ModelCodePolicy::Refused));
    let has_model = choices.iter().any(|choice| matches!(choice, FixerChoice::Model(_)));
    let has_command = choices.iter().any(|choice| matches!(choice, FixerChoice::Command(_)));
    if has_command && (target.agent.editable.is_empty() || target.files.folder().is_none()) {
        let error =
            InputError::new("the target marks no file as editable, so the fixer could change nothing");
        bail!(error.hint("list its source under [agent], as in `editable = [\"agent.py\"]`"));
    } else if has_command && !may_edit {
        let error = InputError::new("the fixer's patch to this agent would run outside Wasm");
        bail!(error.hint("add `--run-model-code`, which runs it isolated from your files and the network"));
    } else if has_model && target.agent.editable.is_empty() {
        note("`editable` under [agent] lists no file, so the model can only configure fixes");
    } else if has_model && !may_edit {
        note(
            "a patch to this agent would run outside Wasm, so without `--run-model-code` the model can only configure fixes",
        );
    }
    let mut rivals = Vec::new();
    for path in choices.iter().filter_map(FixerChoice::file) {
        rivals.extend(playbooks_at(target, &path)?);
    }
    let playbook = |sources| PlaybookFixer { memory: memory.clone(), sources };
    let mut fixers: Vec<Box<dyn Fixer>> = Vec::new();
    for choice in choices {
        fixers.push(match choice {
            FixerChoice::Playbook => Box::new(playbook(FixSources::AllBut(rivals.clone()))),
            FixerChoice::File(path) => {
                Box::new(playbook(FixSources::Only(path.display().to_string(), playbooks_at(target, &path)?)))
            }
            FixerChoice::Command(command) => Box::new(CommandFixer::new(runner, command)),
            FixerChoice::Model(model) => {
                Box::new(ModelFixer::new(runner, session.client(*model, ModelRole::Blue)?, may_edit))
            }
        });
    }
    Ok(CombinedFixer { fixers, fallback: playbook(FixSources::default()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tournament(names: &[&str]) -> Result<Vec<FixerChoice>, InputError> {
        let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        FixerChoice::tournament(&SessionOptions { offline: true, ..Default::default() }, &names, None)
    }

    #[test]
    fn an_entrant_is_the_playbook_a_file_or_a_model() {
        let files: Vec<_> =
            tournament(&["playbook", "mine.toml"]).unwrap().iter().map(FixerChoice::file).collect();
        assert_eq!(files, [None, Some("mine.toml".into())]);
        let error = tournament(&["playbook", "some-model"]).err().unwrap();
        assert_eq!(error.message, "this needs a model, and the run is `--offline`");
    }

    #[test]
    fn a_tournament_needs_two_different_entrants() {
        assert!(tournament(&[]).unwrap().is_empty());
        assert!(tournament(&["playbook"]).is_err());
        assert!(tournament(&["playbook", "playbook"]).is_err());
    }
}
