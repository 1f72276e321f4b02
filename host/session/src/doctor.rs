//! Checks what the machine and a target lack. It runs nothing that a manifest names, so any target is safe.

use std::path::Path;

use anyhow::Result;
use bulwark_build::{BuildRequirement, ComponentBuilder, check_sources, stale_reason};
use bulwark_common::files::Files;
use bulwark_common::{InputError, SCHEMA, env};
use bulwark_contracts::{Project, Tool, is_project};
use bulwark_core::Target;
use bulwark_core::build_spec::{BuildMethod, Language};
use bulwark_core::target::{AgentProgram, Network};
use bulwark_manifest::build_specs;
use bulwark_report::setup::{DoctorCheck, DoctorReport};
use bulwark_sandbox::{Isolation, best_isolation};

use crate::session::Session;
use crate::{components, machine, targets};

const TARGET: &str = "the target";

struct Doctor {
    builder: ComponentBuilder,
    checks: Vec<DoctorCheck>,
}

pub fn run(path: &Path) -> Result<DoctorReport> {
    let mut doctor = Doctor { builder: components::builder()?, checks: Vec::new() };
    if is_project(path) {
        doctor.check_contracts(path)?;
    } else if let Some(files) = targets::find_optional(path)? {
        doctor.check_builds(path, &files)?;
    }
    doctor.add(cache(&doctor.builder), false);
    for language in Language::ALL {
        doctor.check_toolchain(language, false);
    }
    doctor.add(BuildRequirement::program("git", Path::new(".")), false);
    doctor.add(isolation()?, false);
    let ok = doctor.checks.iter().all(|check| check.ok || !check.needed);
    Ok(DoctorReport { schema: SCHEMA, ok, checks: doctor.checks })
}

impl Doctor {
    /// Adds a check, once. One that is not `needed` is advice, and cannot fail the report.
    fn add(&mut self, BuildRequirement { name, ok, found, mend }: BuildRequirement, needed: bool) {
        if self.checks.iter().all(|check| check.name != name) {
            self.checks.push(DoctorCheck { name, ok, needed, found, mend });
        }
    }

    fn add_error(&mut self, error: InputError) {
        let hint = error.hint.as_deref().unwrap_or("correct that file");
        self.add(BuildRequirement::unmet(TARGET, error.to_string(), hint), true);
    }

    fn check_contracts(&mut self, path: &Path) -> Result<()> {
        match Project::open(path) {
            Ok(project) => self
                .add(BuildRequirement::met(TARGET, format!("{} is a Foundry project", project.name)), true),
            Err(error) => self.add_error(error.downcast()?),
        }
        for tool in Tool::ALL {
            let check = match tool.find() {
                Some(found) => BuildRequirement::met(tool.program(), found.display().to_string()),
                None => BuildRequirement::unmet(tool.program(), "it is not on PATH", tool.install_command()),
            };
            self.add(check, true);
        }
        Ok(())
    }

    fn check_toolchain(&mut self, language: Language, needed: bool) {
        // Not in the target's folder, where a toolchain file could name a program.
        for requirement in self.builder.requirements(language, &std::env::temp_dir()) {
            self.add(requirement, needed);
        }
    }

    /// Checks each component's tools and sources, and then the target itself if none is stale.
    fn check_builds(&mut self, path: &Path, files: &Files) -> Result<()> {
        let Ok(specs) = build_specs(files).map_err(|error| self.add_error(error)) else { return Ok(()) };
        let (folder, mut is_built) = (files.folder().unwrap_or(Path::new(".")), true);
        for spec in specs.iter().filter(|spec| spec.kind.is_some()) {
            match &spec.method {
                BuildMethod::Sdk { language, .. } => self.check_toolchain(*language, true),
                BuildMethod::Command { command, .. } => {
                    self.add(BuildRequirement::program(&command[0], folder), true)
                }
            }
            let name = files.display(&spec.component);
            let Some(why) = stale_reason(files, spec) else {
                self.add(BuildRequirement::met(name, "up to date"), true);
                continue;
            };
            is_built = false;
            if let Err(error) = check_sources(folder, spec) {
                self.add_error(error);
            }
            let command = targets::suggested_commands(path).build();
            self.add(BuildRequirement::unmet(name, format!("it {why}"), command), true);
        }
        if is_built {
            match Session::as_built(path) {
                Ok(session) => self.check_target(&session.runner.target, folder)?,
                Err(error) => self.add_error(error.downcast()?),
            }
        }
        Ok(())
    }

    fn check_target(&mut self, target: &Target, folder: &Path) -> Result<()> {
        self.add(BuildRequirement::met(TARGET, format!("{} loads", target.name)), true);
        if let AgentProgram::Command(command) = &target.agent.program {
            let workdir = folder.join(target.agent.workdir.as_deref().unwrap_or("."));
            self.add(BuildRequirement::program(&command[0], &workdir), true);
            self.add(isolation()?, cfg!(windows) || target.agent.network == Some(Network::Isolated));
        }
        for name in target.services.iter().filter_map(|service| service.live.as_ref()?.key_env.as_ref()) {
            let hint = format!("export {name}=…, or run with --offline");
            let key = match env::path(name) {
                Some(_) => BuildRequirement::met(name, "set"),
                None => BuildRequirement::unmet(name, "it is not set, and a live model needs it", hint),
            };
            self.add(key, false);
        }
        Ok(())
    }
}

fn cache(builder: &ComponentBuilder) -> BuildRequirement {
    let folder = builder.tools.parent().unwrap_or(&builder.tools);
    let Err(error) = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)) else {
        return BuildRequirement::met("the cache", folder.display().to_string());
    };
    let found = format!("cannot write in {}: {error}", folder.display());
    BuildRequirement::unmet("the cache", found, "export BULWARK_CACHE_DIR=A_FOLDER_OF_YOUR_OWN")
}

fn isolation() -> Result<BuildRequirement> {
    const NAME: &str = "isolation";
    let mend = match std::env::consts::OS {
        "linux" => {
            "allow user namespaces, or use Linux 6.2 or later with Landlock (in Docker, with --cap-add SYS_PTRACE); or run with --allow-network"
        }
        "windows" => "wsl --install, or build the agent as a component",
        _ => "take the agent's real keys out of its reach, and run with --allow-network",
    };
    Ok(match best_isolation(&machine::own_program()?) {
        Ok(how) => {
            let by = if how == Isolation::Landlock { "Landlock and seccomp" } else { "namespaces" };
            BuildRequirement::met(
                NAME,
                format!("a native agent is kept from the network and your files by {by}"),
            )
        }
        Err(cause) => BuildRequirement::unmet(NAME, cause.to_string(), mend),
    })
}
