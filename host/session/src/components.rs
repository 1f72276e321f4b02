//! Builds a target's components, and makes sure that no command runs a stale one.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bulwark_build::{ComponentBuilder, stale_reason};
use bulwark_common::InputError;
use bulwark_common::files::{Files, is_code};
use bulwark_core::Target;
use bulwark_core::build_spec::{BuildSpec, Kind};
use bulwark_core::target::AgentProgram;
use bulwark_manifest::build_specs;
use bulwark_native::ModelCodePolicy;
use bulwark_report::setup::BuiltComponent;
use bulwark_report::terminal::{note, warn};
use bulwark_runner::Rebuild;

use crate::options::SessionOptions;
use crate::{machine, model_code, targets};

/// A checkout or an archive writes its files in any order, within about this long.
const DATE_SLACK: Duration = Duration::from_secs(10);

pub(crate) fn builder() -> Result<ComponentBuilder, InputError> {
    let no_home =
        InputError::new("there is no home folder to keep toolchains in").hint("set BULWARK_CACHE_DIR");
    Ok(ComponentBuilder { tools: machine::cache_dir().ok_or(no_home)?.join("tools"), log: note })
}

/// Builds one component, and returns the warnings.
fn build(files: &Files, spec: &BuildSpec, kind: Kind) -> Result<Vec<String>> {
    let folder = files.folder().ok_or_else(|| InputError::new("a built-in target is built already"))?;
    note(&format!("building {}", files.display(&spec.component)));
    builder()?.build(folder, spec, kind)
}

/// Builds the components that are stale, or with `force` all of them.
pub fn build_all(files: &Files, force: bool, agent_only: bool) -> Result<Vec<BuiltComponent>> {
    let mut components = Vec::new();
    for spec in build_specs(files)?.iter().filter(|spec| !agent_only || spec.kind == Some(Kind::Agent)) {
        let file = files.display(&spec.component);
        let Some(kind) = spec.kind else {
            note(&format!("{file} is not built, since the manifest does not use it and it has no `kind`"));
            continue;
        };
        let rebuilt = force || stale_reason(files, spec).is_some();
        let warnings = if rebuilt { build(files, spec, kind)? } else { Vec::new() };
        warnings.iter().for_each(|warning| warn(warning));
        components.push(BuiltComponent { file, kind, rebuilt, warnings });
    }
    Ok(components)
}

/// Refuses a stale component, unless the user chose to build it or to use it as it is.
/// Neither is the default: a verdict on old code misleads, and a build runs the target's code unsandboxed.
pub(crate) fn check_stale(files: &Files, options: &SessionOptions) -> Result<()> {
    for spec in build_specs(files)? {
        let Some(kind) = spec.kind else { continue };
        let Some(why) = stale_reason(files, &spec) else { continue };
        let message = format!("{} {why}", files.display(&spec.component));
        let exists = !files.list(&spec.component).is_empty();
        if options.build {
            build(files, &spec, kind)?.iter().for_each(|warning| warn(warning));
        } else if options.as_built && exists {
            warn(&message);
        } else {
            let anyway = if exists { ", or `--as-built` to use it as it is" } else { "" };
            let hint = format!(
                "run `{}`, or add `--build`{anyway}",
                targets::suggested_commands(&options.target).build()
            );
            bail!(InputError::new(message).hint(hint));
        }
    }
    Ok(())
}

/// Returns what rebuilds the agent in one of the Judge's workspaces, where a proposal may have edited it.
pub(crate) fn rebuild(original: &Files, may_build: bool, policy: ModelCodePolicy) -> Result<Rebuild> {
    let (mut agents, others): (Vec<_>, Vec<_>) =
        build_specs(original)?.into_iter().partition(|spec| spec.kind == Some(Kind::Agent));
    let (agent, original) = (agents.pop(), original.clone());
    Ok(Box::new(move |workspace, stack| {
        let is_edited = |other: &&BuildSpec| {
            stale_reason(workspace, other).is_some_and(|why| {
                stack.edits.keys().any(|path| why.contains(path))
                    && stale_reason(&original, other) != Some(why)
            })
        };
        if let Some(BuildSpec { component, .. }) = others.iter().find(is_edited) {
            bail!(InputError::new(format!(
                "it edits a source of {component}, and only the agent may change"
            )));
        }
        let Some(agent) = agent.as_ref().filter(|agent| stale_reason(workspace, agent).is_some()) else {
            return Ok(());
        };
        if stack.has_model_code {
            let folder = workspace.folder().expect("a workspace is a folder");
            return model_code::build(folder, agent, &stack.edits, policy);
        }
        let refusal = "it edits the component's source, which is built again only with `--build`";
        ensure!(may_build, InputError::new(refusal));
        build(workspace, agent, Kind::Agent).map(drop)
    }))
}

/// Warns if an agent that Bulwark does not build is older than its source. Only dates can tell.
pub(crate) fn warn_if_older_than_source(Target { agent, files, .. }: &Target) -> Result<()> {
    let AgentProgram::Component(component) = &agent.program else { return Ok(()) };
    let date = |file: &str| files.folder()?.join(file).metadata().ok()?.modified().ok();
    let Some(built) = date(component) else { return Ok(()) };
    if build_specs(files)?.iter().any(|spec| spec.component == *component) {
        return Ok(());
    }
    let mut sources = agent.source.iter().flat_map(|source| files.list(source));
    if let Some(newer) = sources.find(|file| is_code(file) && date(file) > built.checked_add(DATE_SLACK)) {
        warn(&format!(
            "{} is older than {newer}, so it may be stale; build it again",
            files.display(component)
        ));
    }
    Ok(())
}
