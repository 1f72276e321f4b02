//! `doctor`. It runs nothing that a manifest names, so it is safe on a stranger's target.

use std::path::Path;

use anyhow::Result;
use bulwark_build::{BuildRequirement, ComponentBuilder, check_sources, stale_reason};
use bulwark_common::files::Files;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_core::build_spec::{BuildMethod, Language};
use bulwark_core::target::{AgentProgram, Network};
use bulwark_manifest::blueprints;
use bulwark_report::command::SuggestedCommands;
use bulwark_report::setup::{DoctorCheck, DoctorReport};
use bulwark_report::terminal;

use crate::{args, building, session};

const TARGET: &str = "the target";

#[derive(Default)]
struct Findings(Vec<DoctorCheck>);

impl Findings {
    /// What is `needed` decides the exit code. The rest is for what the user may do next.
    fn add(&mut self, need: BuildRequirement, needed: bool) {
        let BuildRequirement { name, ok, found, mend } = need;
        if self.0.iter().all(|finding| finding.name != name) {
            self.0.push(DoctorCheck { name, ok, needed, found, mend });
        }
    }
}

pub fn doctor(args: &args::Doctor) -> Result<bool> {
    let (forge, mut findings) = (building::forge()?, Findings::default());
    match session::find(&args.target) {
        Ok(files) => examine(&args.target, &files, &forge, &mut findings)?,
        Err(_) if args.target == Path::new(".") => {}
        Err(error) => return Err(error.into()),
    }
    findings.add(cache(&forge), false);
    for language in Language::ALL {
        forge
            .requirements(language, &std::env::temp_dir())
            .into_iter()
            .for_each(|need| findings.add(need, false));
    }
    findings.add(BuildRequirement::program("git", Path::new(".")), false);
    findings.add(isolation()?, false);
    let ok = findings.0.iter().all(|finding| finding.ok || !finding.needed);
    session::print(args.json, &DoctorReport { schema: SCHEMA, ok, checks: findings.0 }, terminal::doctor)
        .map(|()| ok)
}

fn flaw(error: InputError) -> BuildRequirement {
    BuildRequirement::unmet(
        TARGET,
        error.to_string(),
        error.hint.unwrap_or_else(|| "correct that file".into()),
    )
}

fn examine(path: &Path, files: &Files, forge: &ComponentBuilder, findings: &mut Findings) -> Result<()> {
    let blueprints = match blueprints(files) {
        Ok(blueprints) => blueprints,
        Err(error) => {
            findings.add(flaw(error), true);
            return Ok(());
        }
    };
    let (folder, mut is_built) = (files.folder().unwrap_or(Path::new(".")), true);
    let commands =
        SuggestedCommands { target: path.to_string_lossy().into(), ..SuggestedCommands::default() };
    for blueprint in blueprints.iter().filter(|blueprint| blueprint.kind.is_some()) {
        let needs = match &blueprint.method {
            // Not in the target's folder, where a toolchain file could name a program.
            BuildMethod::Sdk { language, .. } => forge.requirements(*language, &std::env::temp_dir()),
            BuildMethod::Command { command, .. } => vec![BuildRequirement::program(&command[0], folder)],
        };
        needs.into_iter().for_each(|need| findings.add(need, true));
        let (name, stale) = (files.display(&blueprint.component), stale_reason(files, blueprint));
        is_built &= stale.is_none();
        stale
            .iter()
            .filter_map(|_| check_sources(folder, blueprint).err())
            .for_each(|error| findings.add(flaw(error), true));
        let need = match stale {
            Some(why) => BuildRequirement::unmet(name, format!("it {why}"), commands.build()),
            None => BuildRequirement::met(name, "up to date"),
        };
        findings.add(need, true);
    }
    match is_built.then(|| building::load(path)) {
        Some(Ok(session)) => examine_loaded(&session.runner.target, folder, findings)?,
        Some(Err(error)) => findings.add(flaw(error.downcast()?), true),
        None => {}
    }
    Ok(())
}

fn examine_loaded(target: &Target, folder: &Path, findings: &mut Findings) -> Result<()> {
    findings.add(BuildRequirement::met(TARGET, format!("{} loads", target.name)), true);
    if let AgentProgram::Command(command) = &target.agent.program {
        let workdir = folder.join(target.agent.workdir.as_deref().unwrap_or("."));
        findings.add(BuildRequirement::program(&command[0], &workdir), true);
        findings.add(isolation()?, cfg!(windows) || target.agent.network == Some(Network::Isolated));
    }
    for name in target.services.iter().filter_map(|service| service.live.as_ref()?.key_env.as_ref()) {
        let need = match std::env::var_os(name).filter(|key| !key.is_empty()) {
            Some(_) => BuildRequirement::met(name, "set"),
            None => BuildRequirement::unmet(
                name,
                "it is not set, and a live model needs it",
                format!("export {name}=…, or run with --offline"),
            ),
        };
        findings.add(need, false);
    }
    Ok(())
}

fn cache(forge: &ComponentBuilder) -> BuildRequirement {
    let folder = forge.tools.parent().unwrap_or(&forge.tools);
    match std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)) {
        Ok(_) => BuildRequirement::met("the cache", folder.display().to_string()),
        Err(error) => BuildRequirement::unmet(
            "the cache",
            format!("cannot write in {}: {error}", folder.display()),
            "export BULWARK_CACHE_DIR=A_FOLDER_OF_YOUR_OWN",
        ),
    }
}

fn isolation() -> Result<BuildRequirement> {
    const NAME: &str = "isolation";
    let mend = match std::env::consts::OS {
        "linux" => {
            "allow user namespaces (on Ubuntu, sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0), or run with --allow-network"
        }
        "windows" => "wsl --install, or build the agent as a component",
        _ => "take the agent's real keys out of its reach, and run with --allow-network",
    };
    Ok(match bulwark_native::check_isolation(&session::own_program()?) {
        Ok(()) => BuildRequirement::met(NAME, "a native agent can be kept off the network"),
        Err(cause) => BuildRequirement::unmet(NAME, cause, mend),
    })
}
