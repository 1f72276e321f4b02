//! Makes sure that each side of a gate runs its own code, and refuses to compare them when it cannot.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::files::is_code;
use bulwark_common::limits::MAX_NOTE_CHARS;
use bulwark_common::text::excerpt;
use bulwark_core::Target;
use bulwark_core::target::AgentProgram;
use bulwark_core::variables::INHERITED_VARIABLES;
use bulwark_publish::git::{Repository, UnpackedCommit};
use bulwark_runner::installs::{self, LocalInstall, is_virtualenv};
use bulwark_sandbox::Mounts;
use serde_json::Value;

const BUILD_HINT: &str = "name the command that makes it, as in `build = [\"npx\", \"tsc\"]` under [agent]";
const BUILD_LINES_SHOWN: usize = 5;

/// The side of the gate that is in the working tree.
struct Change<'a> {
    target: &'a Target,
    root: PathBuf,
    workdir: PathBuf,
    /// Paths from the root that an agent needs in order to run, and that nobody commits.
    borrowed: Vec<PathBuf>,
    installs: Vec<LocalInstall>,
}

fn refusal(why: String, hint: &str) -> InputError {
    InputError::new(format!("the gate cannot be sure that each side runs its own code: {why}")).hint(hint)
}

/// Checks and builds both sides. Returns the mounts that the base must run with, if the system allows them.
pub fn prepare_sides(
    repository: &Repository,
    unpacked: &UnpackedCommit,
    base: &Target,
    change: &Target,
    supervisor: &Path,
) -> Result<Option<Mounts>> {
    if base.is_sandboxed() && change.is_sandboxed() {
        return Ok(None);
    }

    let working_tree = Change::find(repository, change, supervisor)?;
    working_tree.check_is_in_repository()?;
    working_tree.check_has_no_copy(&repository.changed_files(&unpacked.commit)?)?;
    if change.agent.build.is_empty() {
        working_tree.check_needs_no_build(&repository.ignored()?)?;
    }
    // What the base has committed is its own, and a link that it has committed may lead anywhere.
    let is_free = |path: &&PathBuf| {
        let place = unpacked.tree.join(path);
        place.symlink_metadata().is_err()
            && !place.ancestors().take_while(|above| *above != unpacked.tree).any(Path::is_symlink)
    };
    let borrowed = working_tree.borrowed.iter().filter(is_free).cloned().collect();
    let mounts = Mounts { root: working_tree.root.clone(), tree: unpacked.tree.clone(), borrowed };
    let can_mount = Mounts { borrowed: Vec::new(), ..mounts.clone() }.are_allowed(supervisor)?;
    if !can_mount {
        working_tree.check_base_cannot_reach(base)?;
    }
    for path in &mounts.borrowed {
        add_borrowed_path(&mounts, path, can_mount)?;
    }
    let prefix = if can_mount { mounts.prefix(supervisor)? } else { Vec::new() };
    // A base from before the manifest named a build is built as the change is.
    let base_build = if base.agent.build.is_empty() { &change.agent.build } else { &base.agent.build };
    build("base", base, &prefix, base_build)?;
    build("change", change, &[], &change.agent.build)?;
    Ok(can_mount.then_some(mounts))
}

/// Adds a path of the working tree to the base's tree: as a mount point, or else as a link.
fn add_borrowed_path(mounts: &Mounts, path: &Path, can_mount: bool) -> std::io::Result<()> {
    let (original, place) = (mounts.root.join(path), mounts.tree.join(path));
    place.parent().map_or(Ok(()), fs::create_dir_all)?;
    #[cfg(unix)]
    if !can_mount {
        return std::os::unix::fs::symlink(original, place);
    }
    if original.is_dir() { fs::create_dir(place) } else { fs::write(place, "") }
}

/// Runs a side's build command. It gets the variables that a trial gets, and so none of the user's keys.
fn build(side: &str, target: &Target, prefix: &[String], command: &[String]) -> Result<(), InputError> {
    let Some(workdir) = installs::workdir(target).filter(|_| !command.is_empty()) else { return Ok(()) };
    let words = [prefix, command].concat();
    let inherited = INHERITED_VARIABLES.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    let mut process = Command::new(&words[0]);
    process.args(&words[1..]).current_dir(workdir).stdin(Stdio::null());
    let why = match process.env_clear().envs(inherited).envs(installs::agent_env(target)).output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => {
            let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            let lines: Vec<_> = printed.lines().filter(|line| !line.trim().is_empty()).collect();
            let last = lines[lines.len().saturating_sub(BUILD_LINES_SHOWN)..].join(" ");
            format!("{}: {}", output.status, excerpt(&last, MAX_NOTE_CHARS))
        }
        Err(error) => error.to_string(),
    };
    Err(InputError::new(format!("`{}` cannot build the {side}: {why}", command.join(" "))).hint(
        "check `build` under [agent]; it gets the variables that a trial gets, and not those of your shell",
    ))
}

impl<'a> Change<'a> {
    fn find(repository: &Repository, target: &'a Target, supervisor: &Path) -> Result<Self> {
        let root = repository.root().canonicalize()?;
        let workdir = installs::workdir(target).unwrap_or(root.clone());
        let prefixes = installs::python_prefixes(target, &workdir);
        let is_needed = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name == "node_modules" || name.starts_with(".env") || is_virtualenv(&root.join(path))
        };
        let mut needed: BTreeSet<_> = repository.untracked()?.into_iter().filter(is_needed).collect();
        let programs =
            prefixes.iter().map(PathBuf::as_path).filter(|prefix| is_virtualenv(prefix)).chain([supervisor]);
        needed.extend(programs.filter_map(|path| path.strip_prefix(&root).ok()).map(PathBuf::from));
        let is_outermost = |path: &&PathBuf| !path.ancestors().skip(1).any(|above| needed.contains(above));
        let borrowed =
            needed.iter().filter(is_outermost).filter(|path| root.join(path).exists()).cloned().collect();
        let sites = prefixes.iter().flat_map(|prefix| installs::site_folders(prefix));
        let installs = sites.flat_map(|site| installs::local_installs(&site)).collect();
        Ok(Self { target, root, workdir, borrowed, installs })
    }

    /// Returns the path from the root, if it is one of the repository's own files.
    fn own_path(&self, path: &Path) -> Option<PathBuf> {
        let inside = self.workdir.join(path).canonicalize().ok()?.strip_prefix(&self.root).ok()?.to_owned();
        self.borrowed.iter().all(|borrowed| !inside.starts_with(borrowed)).then_some(inside)
    }

    fn check_is_in_repository(&self) -> Result<(), InputError> {
        const HINT: &str = "keep bulwark.toml in the agent's own repository, and run the gate there";
        if !self.workdir.starts_with(&self.root) {
            let why = format!("the agent runs in {}, outside the repository", self.workdir.display());
            return Err(refusal(why, HINT));
        }
        let AgentProgram::Command(command) = &self.target.agent.program else { return Ok(()) };
        let scripts = command
            .iter()
            .filter(|word| is_code(word))
            .filter_map(|word| self.workdir.join(word).canonicalize().ok());
        let (inside, outside): (Vec<_>, Vec<_>) = scripts.partition(|script| script.starts_with(&self.root));
        let (Some(script), true) = (outside.first(), inside.is_empty()) else { return Ok(()) };
        Err(refusal(format!("the agent is {}, outside the repository", script.display()), HINT))
    }

    /// Refuses an installed copy of a changed file: both sides would run it, and neither the change.
    fn check_has_no_copy(&self, changed: &[PathBuf]) -> Result<(), InputError> {
        let mut copied = Vec::new();
        for LocalInstall { source, dist_info } in &self.installs {
            let record = dist_info.as_ref().and_then(|info| fs::read_to_string(info.join("RECORD")).ok());
            let listed: Vec<_> = record
                .iter()
                .flat_map(|text| text.lines())
                .filter_map(|line| line.split(',').next())
                .collect();
            // An editable install of another checkout is a copy too.
            let is_elsewhere = dist_info.is_none() && !source.starts_with(&self.root);
            let is_copied = |file: &&PathBuf| {
                listed.iter().any(|listed| file.ends_with(listed))
                    || (is_elsewhere
                        && is_code(&file.to_string_lossy())
                        && tails(file).any(|tail| source.join(tail).is_file()))
            };
            if let Some(file) = changed.iter().find(is_copied) {
                copied.push((file, dist_info.as_ref().unwrap_or(source).clone()));
            }
        }
        copied.extend(changed.iter().filter_map(|file| Some((file, self.node_copy(file)?))));
        let Some((file, place)) = copied.first() else { return Ok(()) };
        Err(refusal(
            format!("{} has changed, and a copy of it is installed, by {}", file.display(), place.display()),
            "install this checkout as a link, as `pip install -e` and npm's workspaces do",
        ))
    }

    /// Finds an installed copy of the npm package that holds the file. A link to that package is no copy.
    fn node_copy(&self, file: &Path) -> Option<PathBuf> {
        let mut folders = file.ancestors().skip(1).map(|above| self.root.join(above));
        let package = folders.find(|folder| folder.join("package.json").is_file())?;
        let manifest: Value = serde_json::from_slice(&fs::read(package.join("package.json")).ok()?).ok()?;
        let name = manifest["name"].as_str().filter(|name| !name.is_empty())?;
        let mut places = self.workdir.ancestors().map(|above| above.join("node_modules").join(name));
        let installed = places.find(|path| path.exists())?;
        (!self.workdir.starts_with(&package) && installed.canonicalize().ok()? != package)
            .then_some(installed)
    }

    /// Refuses an agent whose own code git ignores, since the base would lack it.
    fn check_needs_no_build(&self, ignored: &[PathBuf]) -> Result<(), InputError> {
        let mut paths = installs::named_paths(self.target, &self.workdir);
        paths.retain(|path| is_code(&path.to_string_lossy()));
        paths.extend(installs::program(self.target, &self.workdir).filter(|program| !program.is_symlink()));
        let is_ignored = |file: &PathBuf| ignored.iter().any(|ignored| file.starts_with(ignored));
        let Some(file) = paths.iter().filter_map(|path| self.own_path(path)).find(is_ignored) else {
            return Ok(());
        };
        Err(refusal(format!("git ignores {}, so the base has none", file.display()), BUILD_HINT))
    }

    /// Refuses a path or link from the base into the working tree: with no mounts, it leads to the change's code.
    fn check_base_cannot_reach(&self, base: &Target) -> Result<(), InputError> {
        let workdir = installs::workdir(base).unwrap_or(self.workdir.clone());
        let named = installs::named_paths(base, &workdir).into_iter().map(|path| workdir.join(path));
        let editable = self.installs.iter().filter(|install| install.dist_info.is_none());
        let modules = self.borrowed.iter().filter(|path| path.ends_with("node_modules"));
        let packages = modules.flat_map(|modules| installs::node_packages(&self.root.join(modules)));
        let linked = packages.filter_map(|package| installs::linked_source(&package));
        let mut paths: Vec<_> = named.chain(installs::program(base, &workdir)).collect();
        paths.push(workdir);
        paths.extend(editable.map(|install| install.source.clone()).chain(linked));
        let Some(path) = paths.iter().find(|path| self.own_path(path).is_some()) else { return Ok(()) };
        Err(refusal(
            format!(
                "the base would reach {} in the working tree, and this system has no mount namespace to hide that",
                path.display()
            ),
            "run the gate on Linux with user namespaces allowed, or use relative paths and no editable install",
        ))
    }
}

/// Yields the path, and each shorter end of it that still names a folder.
fn tails(file: &Path) -> impl Iterator<Item = PathBuf> {
    (0..file.iter().count().saturating_sub(1).max(1)).map(|skipped| file.iter().skip(skipped).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_keeps_a_folder_unless_the_path_has_none() {
        let tails = |path| Vec::from_iter(tails(Path::new(path)));
        assert_eq!(tails("src/bot/agent.py"), [Path::new("src/bot/agent.py"), Path::new("bot/agent.py")]);
        assert_eq!(tails("agent.py"), [Path::new("agent.py")]);
    }
}
