//! Reads `bulwark.toml` into a [`Target`], and refuses what is wrong with the line that says so.

mod agent;
mod checks;
mod endpoints;
mod layers;
mod schema;

pub(crate) use self::layers::is_standard_fault;
use crate::files::{Files, normalise};
use crate::limits::{Limits, MAX_ITEMS, MAX_NAME_CHARS};
use crate::source::Origin;
use crate::target::MANIFEST;
use crate::{InputError, Target};

type Checked<T> = Result<T, InputError>;

impl Target {
    pub fn load(files: Files) -> Checked<Self> {
        let source = files.source(MANIFEST)?;
        let manifest: schema::Manifest = source.parse()?;
        let root = source.at("");
        check_name(&manifest.name, &root.key("name"))?;
        check_sizes(&manifest, &root)?;
        check_limits(&manifest.limits, &root.key("limits"))?;
        let backend =
            manifest.backend.map(|backend| endpoints::backend(backend, root.key("backend"))).transpose()?;
        let services = endpoints::services(manifest.services, &root.key("services"))?;
        let endpoints =
            endpoints::endpoints(manifest.endpoints, &services, backend.is_some(), &root.key("endpoints"))?;
        if manifest.tasks.is_empty() && backend.is_none() {
            return Err(root
                .key("tasks")
                .error("the target has no tasks")
                .hint("add `tasks = [\"…\"]` above the first table"));
        }
        let faults = layers::faults(manifest.faults, &endpoints, &root.key("faults"))?;
        Ok(Self {
            name: manifest.name,
            tasks: manifest.tasks,
            agent: agent::agent(manifest.agent, &services, root.key("agent"))?,
            limits: manifest.limits,
            fixes: layers::fixes(manifest.fixes, &endpoints, &root.key("fixes"))?,
            candidates: layers::candidates(
                manifest.candidates,
                &faults,
                &endpoints,
                &files,
                &root.key("candidates"),
            )?,
            hand_off: manifest.hand_off.map(|table| layers::hand_off(table, root.key("hand_off"))),
            rules: checks::rules(manifest.rules, &endpoints, &root.key("rules"))?,
            goal: manifest.goal.map(|goal| checks::check(&goal, &endpoints, root.key("goal"))).transpose()?,
            money: manifest
                .money_at_risk
                .map(|money| checks::money(money, &endpoints, &root.key("money_at_risk")))
                .transpose()?,
            manifest: source,
            backend,
            services,
            endpoints,
            faults,
            files,
        })
    }
}

fn check_sizes(manifest: &schema::Manifest, root: &Origin) -> Checked<()> {
    let sizes = [
        ("services", manifest.services.len()),
        ("endpoints", manifest.endpoints.len()),
        ("faults", manifest.faults.len()),
        ("rules", manifest.rules.len()),
        ("candidates", manifest.candidates.len()),
    ];
    match sizes.iter().find(|(_, size)| *size > MAX_ITEMS) {
        Some((key, size)) => {
            Err(root.key(key).error(format!("there are {size} {key}, and the limit is {MAX_ITEMS}")))
        }
        None => Ok(()),
    }
}

fn check_limits(limits: &Limits, origin: &Origin) -> Checked<()> {
    match limits.with_ceilings().into_iter().find(|(_, value, ceiling)| !(1..=*ceiling).contains(value)) {
        Some((name, _, ceiling)) => {
            Err(origin.key(name).error(format!("`{name}` must be from 1 to {ceiling}")))
        }
        None => Ok(()),
    }
}

fn check_name(name: &str, origin: &Origin) -> Checked<()> {
    let length_fits = (1..=MAX_NAME_CHARS).contains(&name.chars().count());
    if length_fits && !name.starts_with('-') && crate::text::one_line(name) == name {
        return Ok(());
    }
    Err(origin.error(format!(
        "a name is one line of 1 to {MAX_NAME_CHARS} characters, and does not start with `-`"
    )))
}

fn inside_path(path: &str, origin: &Origin) -> Checked<String> {
    normalise(path).ok_or_else(|| {
        origin
            .error(format!("`{path}` leads outside the target's folder"))
            .hint("give a relative path with no `..`")
    })
}

fn check_env_name(name: &str, origin: &Origin) -> Checked<()> {
    match !name.is_empty()
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
    {
        true => Ok(()),
        false => Err(origin.error(format!("{name:?} is not the name of an environment variable"))),
    }
}

/// Checks each item of a list, with its own place in the file.
fn each<T, U>(
    items: Vec<T>,
    origin: &Origin,
    mut check: impl FnMut(T, Origin) -> Checked<U>,
) -> Checked<Vec<U>> {
    items.into_iter().enumerate().map(|(index, item)| check(item, origin.key(index))).collect()
}
