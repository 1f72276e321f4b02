//! Reads `bulwark.toml` into a [`Target`]. Each error points at the line that caused it.

mod agent;
mod builds;
mod catalogue;
mod checks;
mod compile;
pub mod criteria;
mod endpoints;
mod faults;
mod json_schema;
mod layers;
mod lock;
pub mod pack_text;
mod packs;
mod schema;
mod server;
mod services;

use std::sync::Arc;

use bulwark_common::InputError;
use bulwark_common::files::{Files, normalise};
use bulwark_common::limits::{Limits, MAX_ITEMS, MAX_NAME_CHARS, MAX_TURNS};
use bulwark_common::source::{Origin, SourceFile};
use bulwark_core::Target;
use bulwark_core::fault::DefinedIn;
use bulwark_core::target::MANIFEST;

pub use self::builds::blueprints;
use self::catalogue::FaultCatalogue;
pub use self::checks::compile_check as rule_check;
pub use self::compile::{PackedFault, compile_pack};
pub use self::endpoints::infer_api;
pub use self::faults::SPEC_KEYS;
pub use self::json_schema::{SchemaKind, json_schema};
pub use self::layers::SELECTORS;
pub use self::lock::{LockedRule, RULES_LOCK, lock_text, locked_rules};
use self::packs::ParsedPack;
pub use self::packs::{FAULTS_FOLDER, PLAYBOOKS_FOLDER, PackLayer, PackSources};
pub use self::services::SAMPLES_FOLDER;

type InputResult<T> = Result<T, InputError>;

/// Creates a target with no endpoints, for commands that work on packs without a target.
pub fn blank_target(pack_sources: PackSources) -> InputResult<Target> {
    const MANIFEST_TEXT: &[u8] =
        b"name = 'none'\ntasks = ['']\nagent.command = ['true']\nlimits.body_bytes = 104857600\n\
            rules = [{ says = 'None.', check = 'true' }]";
    load(Files::BuiltIn { name: "none", files: &[(MANIFEST, MANIFEST_TEXT)] }, pack_sources)
}

pub fn load(files: Files, pack_sources: PackSources) -> InputResult<Target> {
    let source = files.read_source(MANIFEST)?;
    check_manifest(source.parse()?, source, files, Some(pack_sources))
}

/// Loads only the agent and its tasks. Recording needs no more, and a new manifest may have no more.
pub fn load_agent_only(files: Files, source: Arc<SourceFile>) -> InputResult<Target> {
    let mut manifest: schema::Manifest = source.parse()?;
    manifest.rules =
        vec![schema::Rule { says: "None.".into(), check: Some("true".into()), may_lack: Vec::new() }];
    (manifest.services, manifest.endpoints, manifest.packs, manifest.faults, manifest.fixes) =
        Default::default();
    (manifest.goal, manifest.backend, manifest.money_at_risk, manifest.hand_off, manifest.candidates) =
        Default::default();
    manifest.goals.clear();
    check_manifest(manifest, source, files, None)
}

/// Validates a parsed manifest into a target. With no `supply`, it gets no packs, not even its own.
fn check_manifest(
    manifest: schema::Manifest,
    source: Arc<SourceFile>,
    files: Files,
    pack_sources: Option<PackSources>,
) -> InputResult<Target> {
    let root = source.at("");
    check_name(&manifest.name, &root.key("name"))?;
    check_sizes(&manifest, &root)?;
    check_limits(&manifest.limits, &root.key("limits"))?;
    let backend =
        manifest.backend.map(|backend| services::load_backend(backend, root.key("backend"))).transpose()?;
    let tasks = check_each(manifest.tasks, &root.key("tasks"), task_turns)?;
    let services = services::load_services(manifest.services, &tasks, &files, &root.key("services"))?;
    let endpoints =
        endpoints::load_endpoints(manifest.endpoints, &services, backend.is_some(), &root.key("endpoints"))?;
    if tasks.is_empty() && backend.is_none() {
        return Err(root
            .key("tasks")
            .error("the target has no tasks")
            .hint("add `tasks = [\"…\"]` above the first table"));
    }
    let packs = pack_sources.map_or(Ok(Vec::new()), |pack_sources| pack_sources.read_packs(&files))?;
    let pack_sources = pack_sources.unwrap_or(PackSources::NONE);
    let lists_no_faults = manifest.faults.iter().all(|fault| fault.contains_key("group"));
    let mut parsed_packs = vec![ParsedPack {
        name: manifest.name.clone(),
        provenance: DefinedIn::Manifest,
        is_enabled: true,
        faults: manifest.faults,
        candidates: manifest.candidates,
        root: root.clone(),
    }];
    for (index, pack) in packs.iter().enumerate() {
        parsed_packs.push(pack_sources.parse_pack(&files, index, pack)?);
    }
    parsed_packs.extend(pack_sources.parse_built_in_packs(
        &manifest.packs,
        lists_no_faults,
        &root.key("packs"),
    )?);
    let faults = FaultCatalogue {
        packs: &parsed_packs,
        services: &services,
        endpoints: &endpoints,
        has_backend: backend.is_some(),
    }
    .faults()?;
    let mut candidates = Vec::new();
    for ParsedPack { candidates: tables, provenance, root, .. } in parsed_packs {
        candidates.extend(layers::load_candidates(
            tables,
            &provenance,
            &faults,
            &endpoints,
            &files,
            &root.key("candidates"),
        )?);
    }
    Ok(Target {
        name: manifest.name,
        agent: agent::load_agent(manifest.agent, &services, root.key("agent"))?,
        limits: manifest.limits,
        fixes: layers::load_fixes(manifest.fixes, &endpoints, &root.key("fixes"))?,
        candidates,
        hand_off: manifest.hand_off.map(|table| layers::hand_off_layer(table, root.key("hand_off"))),
        rules: checks::load_rules(
            manifest.rules,
            &endpoints,
            tasks.iter().any(|turns| turns.len() > 1),
            &locked_rules(&files)?,
            pack_sources.defers_rules,
            &root.key("rules"),
        )?,
        goal: manifest
            .goal
            .map(|goal| checks::compile_check(&goal, &endpoints, root.key("goal")))
            .transpose()?,
        task_goals: checks::load_task_goals(manifest.goals, &tasks, &endpoints, &root.key("goals"))?,
        money: manifest
            .money_at_risk
            .map(|money| checks::load_money(money, &endpoints, &root.key("money_at_risk")))
            .transpose()?,
        manifest: source,
        tasks,
        backend,
        services,
        endpoints,
        faults,
        packs,
        files,
    })
}

fn task_turns(task: schema::Task, origin: Origin) -> InputResult<Vec<String>> {
    match task {
        schema::Task::One(task) => Ok(vec![task]),
        schema::Task::Turns(task_turns) if (1..=MAX_TURNS).contains(&task_turns.len()) => Ok(task_turns),
        schema::Task::Turns(_) => Err(origin.error(format!("a task has from 1 to {MAX_TURNS} turns"))),
    }
}

fn check_sizes(manifest: &schema::Manifest, root: &Origin) -> InputResult<()> {
    let sizes = [
        ("services", manifest.services.len()),
        ("endpoints", manifest.endpoints.len()),
        ("faults", manifest.faults.len()),
        ("rules", manifest.rules.len()),
        ("candidates", manifest.candidates.len()),
        ("builds", manifest.builds.len()),
    ];
    match sizes.iter().find(|(_, size)| *size > MAX_ITEMS) {
        Some((key, size)) => {
            Err(root.key(key).error(format!("there are {size} {key}, and the limit is {MAX_ITEMS}")))
        }
        None => Ok(()),
    }
}

fn check_limits(limits: &Limits, origin: &Origin) -> InputResult<()> {
    match limits.with_maximums().into_iter().find(|(_, value, ceiling)| !(1..=*ceiling).contains(value)) {
        Some((name, _, ceiling)) => {
            Err(origin.key(name).error(format!("`{name}` must be from 1 to {ceiling}")))
        }
        None => Ok(()),
    }
}

fn check_name(name: &str, origin: &Origin) -> InputResult<()> {
    let length_fits = (1..=MAX_NAME_CHARS).contains(&name.chars().count());
    if length_fits && !name.starts_with('-') && bulwark_common::text::one_line(name) == name {
        return Ok(());
    }
    Err(origin.error(format!(
        "a name is one line of 1 to {MAX_NAME_CHARS} characters, and does not start with `-`"
    )))
}

fn check_inside_path(path: &str, origin: &Origin) -> InputResult<String> {
    normalise(path).ok_or_else(|| {
        origin
            .error(format!("`{path}` leads outside the target's folder"))
            .hint("give a relative path with no `..`")
    })
}

fn check_env_name(name: &str, origin: &Origin) -> InputResult<()> {
    match !name.is_empty()
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
    {
        true => Ok(()),
        false => Err(origin.error(format!("{name:?} is not the name of an environment variable"))),
    }
}

/// Runs `check` on each item of a list, passing the item's location in the file.
fn check_each<T, U>(
    items: Vec<T>,
    origin: &Origin,
    mut check: impl FnMut(T, Origin) -> InputResult<U>,
) -> InputResult<Vec<U>> {
    items.into_iter().enumerate().map(|(index, item)| check(item, origin.key(index))).collect()
}
