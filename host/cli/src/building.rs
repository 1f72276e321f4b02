//! `build`, and the check that no other command runs a stale component.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use bulwark_build::{ComponentBuilder, stale_reason};
use bulwark_common::files::{Files, is_code};
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_core::build_spec::{BuildSpec, Kind};
use bulwark_core::target::AgentProgram;
use bulwark_manifest::blueprints;
use bulwark_native::ModelCodePolicy;
use bulwark_report::command::SuggestedCommands;
use bulwark_report::setup::{BuildSummary, BuiltComponent};
use bulwark_report::terminal;
use bulwark_runner::runner::Rebuild;

use crate::args::{self, Common, Freshness};
use crate::model_code;
use crate::session::{self, Selection, Session};

/// A checkout or an archive writes its files in any order, within about this long.
const DATE_SLACK: Duration = Duration::from_secs(10);

pub fn forge() -> Result<ComponentBuilder, InputError> {
    let homeless =
        || InputError::new("there is no home folder to keep toolchains in").hint("set BULWARK_CACHE_DIR");
    Ok(ComponentBuilder {
        tools: session::cache_dir().ok_or_else(homeless)?.join("tools"),
        log: terminal::note,
    })
}

fn make(files: &Files, blueprint: &BuildSpec, kind: Kind) -> Result<Vec<String>> {
    let folder = files.folder().ok_or_else(|| InputError::new("a built-in target is built already"))?;
    terminal::note(&format!("building {}", files.display(&blueprint.component)));
    forge()?.build(folder, blueprint, kind)
}

pub fn build(args: &args::Build) -> Result<bool> {
    let files = session::find(&args.target)?;
    let mut components = Vec::new();
    for blueprint in blueprints(&files)?
        .into_iter()
        .filter(|blueprint| !args.agent_only || blueprint.kind == Some(Kind::Agent))
    {
        let file = files.display(&blueprint.component);
        let Some(kind) = blueprint.kind else {
            terminal::note(&format!(
                "{file} is not built, since the manifest does not use it and it has no `kind`"
            ));
            continue;
        };
        let rebuilt = args.force || stale_reason(&files, &blueprint).is_some();
        let warnings = if rebuilt { make(&files, &blueprint, kind)? } else { Vec::new() };
        warnings.iter().for_each(|warning| terminal::warn(warning));
        components.push(BuiltComponent { file, kind, rebuilt, warnings });
    }
    // Shows that each fits the contract, and fills the compilation cache.
    if !args.agent_only {
        load(&args.target)?;
    }
    let built = BuildSummary { schema: SCHEMA, components };
    session::print(args.json, &built, terminal::built).map(|()| true)
}

/// The target with every component as it was last built, for a command that runs no trial.
pub fn load(target: &Path) -> Result<Session> {
    let common = Common {
        target: target.into(),
        json: true,
        freshness: Freshness { build: false, as_built: true },
        ..Common::default()
    };
    Session::open(&common, Selection { jobs: Some(1), runs_no_trial: true, ..Selection::default() })
}

/// A verdict on old code would mislead, and a build runs the target's own code unsandboxed. So the user chooses.
pub fn freshen(files: &Files, freshness: Freshness, commands: &SuggestedCommands) -> Result<()> {
    for blueprint in blueprints(files)? {
        let Some((kind, why)) =
            blueprint.kind.and_then(|kind| Some((kind, stale_reason(files, &blueprint)?)))
        else {
            continue;
        };
        let (what, exists) = (
            format!("{} {why}", files.display(&blueprint.component)),
            !files.list(&blueprint.component).is_empty(),
        );
        if freshness.build {
            make(files, &blueprint, kind)?.iter().for_each(|warning| terminal::warn(warning));
        } else if freshness.as_built && exists {
            terminal::warn(&what);
        } else {
            let anyway = if exists { ", or `--as-built` to use it as it is" } else { "" };
            let hint = format!("run `{}`, or add `--build`{anyway}", commands.build());
            return Err(InputError::new(what).hint(hint).into());
        }
    }
    Ok(())
}

/// For the Judge's workspaces, where a proposal may have edited the agent's source.
pub fn rebuild(original: &Files, freshness: Freshness, permission: ModelCodePolicy) -> Result<Rebuild> {
    let (mut agents, others): (Vec<_>, Vec<_>) =
        blueprints(original)?.into_iter().partition(|blueprint| blueprint.kind == Some(Kind::Agent));
    let (agent, original) = (agents.pop(), original.clone());
    Ok(Box::new(move |workspace, stack| {
        let is_edited = |other: &&BuildSpec| {
            stale_reason(workspace, other).is_some_and(|why| {
                stack.edits.keys().any(|path| why.contains(path))
                    && stale_reason(&original, other) != Some(why)
            })
        };
        if let Some(other) = others.iter().find(is_edited) {
            return Err(InputError::new(format!(
                "it edits a source of {}, and only the agent may change",
                other.component
            ))
            .into());
        }
        match agent.as_ref().filter(|agent| stale_reason(workspace, agent).is_some()) {
            None => Ok(()),
            Some(agent) if stack.has_model_code => model_code::build(
                workspace.folder().expect("a workspace is a folder"),
                agent,
                &stack.edits,
                &permission,
            ),
            Some(agent) if freshness.build => make(workspace, agent, Kind::Agent).map(drop),
            Some(_) => Err(InputError::new(
                "it edits the component's source, which is built again only with `--build`",
            )
            .into()),
        }
    }))
}

/// All that can be told of an agent that something else builds.
pub fn warn_by_date(target: &Target) -> Result<()> {
    let (AgentProgram::Component(component), Some(folder)) = (&target.agent.program, target.files.folder())
    else {
        return Ok(());
    };
    if blueprints(&target.files)?.iter().any(|blueprint| blueprint.component == *component) {
        return Ok(());
    }
    let date = |file: &str| folder.join(file).metadata().and_then(|metadata| metadata.modified()).ok();
    let Some(built) = date(component) else { return Ok(()) };
    let mut sources = target.agent.source.iter().flat_map(|source| target.files.list(source));
    if let Some(newer) = sources.find(|file| is_code(file) && date(file) > built.checked_add(DATE_SLACK)) {
        terminal::warn(&format!(
            "{} is older than {newer}, so it may be stale",
            target.files.display(component)
        ));
    }
    Ok(())
}
