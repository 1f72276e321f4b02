//! Finds a native agent's code outside its own folder: paths in its command, and installed packages.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use bulwark_common::InputError;
use bulwark_common::dotenv::Dotenv;
use bulwark_core::Target;
use bulwark_core::target::AgentProgram;
use bulwark_redact::{process_environment, remember_variables};
use itertools::Itertools;
use serde_json::Value;
use url::Url;

/// A Python package that was installed from a folder on this machine.
pub struct LocalInstall {
    /// The folder that it was installed from.
    pub source: PathBuf,
    /// Its `.dist-info` folder, unless it is editable and so runs from `source` itself.
    pub dist_info: Option<PathBuf>,
}

/// Lists a folder's entries, sorted. An unreadable folder has none.
pub fn sorted_entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).sorted().collect()
}

pub fn is_virtualenv(folder: &Path) -> bool {
    folder.join("pyvenv.cfg").is_file() || folder.join("conda-meta").is_dir()
}

/// The folder in which the agent's command runs, if it has one.
pub fn workdir(target: &Target) -> Option<PathBuf> {
    let folder = target.files.folder().filter(|_| !target.is_component())?;
    folder.join(target.agent.workdir.as_deref().unwrap_or(".")).canonicalize().ok()
}

fn command(target: &Target) -> &[String] {
    if let AgentProgram::Command(command) = &target.agent.program { command } else { &[] }
}

/// Returns the environment variables that the manifest sets for the agent or passes on to it.
pub fn agent_env(target: &Target) -> Vec<(String, String)> {
    let passed =
        target.agent.pass_env.iter().filter_map(|name| Some((name.clone(), std::env::var(name).ok()?)));
    passed.chain(target.agent.env.clone()).collect()
}

/// Registers for redaction the secrets that the agent can see: in passed variables and in `.env` files.
pub fn remember_secrets(target: &Target) -> Result<(), InputError> {
    let Some(workdir) = workdir(target) else { return Ok(()) };
    let passed = process_environment().filter(|(name, _)| target.agent.pass_env.contains(name)).collect_vec();
    remember_variables(Dotenv::find(&workdir, command(target))?.all().chain(&passed));
    Ok(())
}

/// Finds a program on the agent's `PATH`. Links are not resolved, since a virtualenv's Python is one.
fn find_on_path(target: &Target, workdir: &Path, program: &str) -> Option<PathBuf> {
    if program.contains('/') {
        return Some(workdir.join(program));
    }
    let path = target.agent.env.get("PATH").map(Into::into).or_else(|| std::env::var_os("PATH"))?;
    std::env::split_paths(&path).map(|folder| workdir.join(folder).join(program)).find(|file| file.is_file())
}

/// Finds the program that the agent's command starts.
pub fn program(target: &Target, workdir: &Path) -> Option<PathBuf> {
    find_on_path(target, workdir, command(target).first()?)
}

/// Returns the existing paths that the command's arguments and the agent's variables name, as written.
pub fn named_paths(target: &Target, workdir: &Path) -> BTreeSet<PathBuf> {
    const NO_CODE: [&str; 3] = ["PATH", "HOME", "TMPDIR"];
    let variables = agent_env(target);
    let values = variables.iter().filter(|(name, _)| !NO_CODE.contains(&&**name)).map(|(_, value)| value);
    // A shell's line, a flag such as `--prompt=x` and a list such as `PYTHONPATH` each hold paths inside them.
    let pieces = |text: &'_ String| {
        let inner = text.split(|character: char| character.is_whitespace() || "=:;&|'\"".contains(character));
        inner.chain([text.as_str()]).map(PathBuf::from).collect::<Vec<_>>()
    };
    let is_there = |path: &PathBuf| {
        let whole = workdir.join(path);
        path.iter().any(|part| part != "/") && (whole.is_file() || whole.is_dir())
    };
    command(target).iter().skip(1).chain(values).flat_map(pieces).filter(is_there).collect()
}

/// Lists the folders of Python packages below a prefix, such as a virtualenv or `/usr`.
pub fn site_folders(prefix: &Path) -> Vec<PathBuf> {
    let versions = ["lib", "local/lib"].into_iter().flat_map(|lib| sorted_entries(&prefix.join(lib)));
    let pythons = versions
        .filter(|folder| folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with("py")));
    let sites = pythons.flat_map(|folder| ["site-packages", "dist-packages"].map(|name| folder.join(name)));
    sites.filter(|site| site.is_dir()).collect()
}

/// Returns the prefix of each Python installation that the command might run.
pub fn python_prefixes(target: &Target, workdir: &Path) -> BTreeSet<PathBuf> {
    let prefix = |program: PathBuf| program.parent()?.parent()?.canonicalize().ok();
    let own = program(target, workdir).and_then(prefix);
    let name = command(target).first().map_or("", |program| program.rsplit('/').next().unwrap_or_default());
    if ["node", "deno", "bun", "npm", "npx", "tsx"].contains(&name) {
        return BTreeSet::new();
    }
    if let Some(own) = own.as_ref().filter(|own| is_virtualenv(own)) {
        return [own.clone()].into();
    }
    // A wrapper such as a shell, `uv run` or `make` may start any of these.
    let mut others = Vec::from_iter(std::env::home_dir().map(|home| home.join(".local")));
    if !name.starts_with("python") {
        others.extend(find_on_path(target, workdir, "python3").and_then(prefix));
        others.extend(named_paths(target, workdir).into_iter().filter_map(|path| prefix(workdir.join(path))));
        others.extend(workdir.ancestors().flat_map(|folder| [".venv", "venv"].map(|name| folder.join(name))));
    }
    own.into_iter().chain(others).filter(|prefix| !site_folders(prefix).is_empty()).collect()
}

/// Lists the packages of a site folder that were installed from folders on this machine.
pub fn local_installs(site: &Path) -> Vec<LocalInstall> {
    let mut installs = Vec::new();
    for entry in sorted_entries(site) {
        match entry.extension().and_then(|extension| extension.to_str()) {
            Some("pth" | "egg-link") => {
                let text = fs::read_to_string(&entry).unwrap_or_default();
                let folders = text.lines().map(Path::new).filter(|path| path.is_absolute() && path.is_dir());
                installs
                    .extend(folders.map(|source| LocalInstall { source: source.into(), dist_info: None }));
            }
            Some("dist-info") => installs.extend(from_direct_url(entry)),
            _ => {}
        }
    }
    installs
}

/// Reads where a package was installed from, in its `direct_url.json` (PEP 610).
fn from_direct_url(dist_info: PathBuf) -> Option<LocalInstall> {
    let note: Value = serde_json::from_slice(&fs::read(dist_info.join("direct_url.json")).ok()?).ok()?;
    let source = Url::parse(note["url"].as_str()?).ok()?.to_file_path().ok()?.canonicalize().ok()?;
    let is_editable = note["dir_info"]["editable"] == true;
    Some(LocalInstall { source, dist_info: (!is_editable).then_some(dist_info) })
}

/// Lists the packages in a `node_modules` folder, including scoped ones.
pub fn node_packages(modules: &Path) -> Vec<PathBuf> {
    let starts_with =
        |path: &Path, sign| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(sign));
    let unscoped =
        |entry: PathBuf| if starts_with(&entry, '@') { sorted_entries(&entry) } else { vec![entry] };
    sorted_entries(modules).into_iter().filter(|entry| !starts_with(entry, '.')).flat_map(unscoped).collect()
}

/// Resolves a package that links to a source folder. Links into a package manager's store give `None`.
pub fn linked_source(package: &Path) -> Option<PathBuf> {
    let source = package.canonicalize().ok().filter(|_| package.is_symlink())?;
    source.iter().all(|part| part != "node_modules").then_some(source)
}
