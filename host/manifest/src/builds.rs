//! Reads the `[[builds]]` tables. They are read first, since a target loads only once its components exist.

use std::path::Path;

use bulwark_common::files::{Files, normalise};
use bulwark_common::source::Origin;
use bulwark_core::build_spec::{BuildMethod, BuildSpec, Kind, Language};
use bulwark_core::target::MANIFEST;

use crate::packs::{FAULTS_FOLDER, PLAYBOOKS_FOLDER};
use crate::schema;
use crate::validate::{InputResult, check_env_name, check_inside_path, require};

pub fn build_specs(files: &Files) -> InputResult<Vec<BuildSpec>> {
    let source = files.read_source(MANIFEST)?;
    let manifest: schema::Manifest = source.parse()?;
    manifest.check_sizes(&source.at(""))?;
    let mut specs: Vec<BuildSpec> = Vec::new();
    for (index, table) in manifest.builds.iter().enumerate() {
        let origin = source.at("/builds").key(index);
        let place = origin.key("component");
        let component = check_inside_path(&table.component, &place)?;
        // A build overwrites this file, so a typo must not be able to name a source file.
        require(component.ends_with(".wasm"), &place, "a component's name ends in .wasm")?;
        let is_first = specs.iter().all(|other| other.component != component);
        require(is_first, &place, format!("two builds write {component}"))?;
        let kind = table.kind.or_else(|| infer_kind(&manifest, &component));
        specs.push(BuildSpec { method: build_method(table, &origin)?, component, kind, origin });
    }
    if let Some(agent) = manifest.agent.component.as_deref().and_then(normalise)
        && files.list(&agent).is_empty()
        && specs.iter().all(|spec| spec.component != agent)
        && let Some(unused) = specs.iter().find(|spec| spec.kind.is_none())
    {
        let message = format!("nothing uses {}, and no build writes the agent", unused.component);
        return Err(unused.origin.key("component").error(message).hint(format!("did you mean `{agent}`?")));
    }
    Ok(specs)
}

fn build_method(table: &schema::Build, origin: &Origin) -> InputResult<BuildMethod> {
    let (env, sources) = (table.env.clone(), table.sources.clone());
    match (table.from.clone(), table.command.clone()) {
        (Some(_), None) if !env.is_empty() || !sources.is_empty() => {
            let key = if env.is_empty() { "sources" } else { "env" };
            Err(origin.key(key).error(format!("`{key}` is for a build that is a `command`")))
        }
        (Some(from), None) => {
            let message = "`from` is a .ts, .mts, .js, .mjs or .py file, or a Cargo.toml";
            let hint = "for another language, give the compiler's `command` and its `sources`";
            let language = Language::from_entry_file(&from);
            let language = language.ok_or_else(|| origin.key("from").error(message).hint(hint))?;
            Ok(BuildMethod::Sdk { language, from })
        }
        (None, Some(command)) => {
            require(!command.is_empty(), &origin.key("command"), "the command is empty")?;
            if sources.is_empty() {
                let error = origin.error("a `command` needs `sources`, by which a stale component is known");
                return Err(error.hint("list the files and folders that it reads, as in sources = [\"src\"]"));
            }
            env.keys().try_for_each(|name| check_env_name(name, &origin.key("env").key(name)))?;
            Ok(BuildMethod::Command { command, env, sources })
        }
        _ => Err(origin.error("a build has either `from` or a `command`")),
    }
}

fn infer_kind(manifest: &schema::Manifest, component: &str) -> Option<Kind> {
    let is_it = |file: Option<&str>| file.and_then(normalise).is_some_and(|file| file == component);
    let mut backends =
        manifest.services.values().flat_map(|service| &service.backend).chain(&manifest.backend);
    let parts = manifest.faults.iter().filter_map(|fault| fault.get("together")?.as_array()).flatten();
    let faults = manifest.faults.iter().chain(parts.filter_map(toml::Value::as_table));
    let mut layers = faults
        .map(|fault| fault.get("component").and_then(toml::Value::as_str))
        .chain(manifest.fixes.iter().map(|fix| fix.component.as_deref()))
        .chain(manifest.candidates.iter().map(|candidate| candidate.component.as_deref()));
    let is_in = |folder| Path::new(component).parent() == Some(Path::new(folder));

    if is_it(manifest.agent.component.as_deref()) {
        Some(Kind::Agent)
    } else if backends.any(|backend| is_it(backend.component.as_deref())) {
        Some(Kind::Backend)
    } else {
        (is_in(FAULTS_FOLDER) || is_in(PLAYBOOKS_FOLDER) || layers.any(is_it)).then_some(Kind::Layers)
    }
}
