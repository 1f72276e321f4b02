//! Hashes the files that a native agent can read. No exact list exists, so it errs towards too many.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use bulwark_common::files::is_code;
use bulwark_common::limits::{MAX_FINGERPRINT_BYTES, MAX_FINGERPRINT_FILES, MAX_TEXT_FILE_BYTES};
use bulwark_common::seed::{Digest, Hasher};
use bulwark_core::Target;
use bulwark_core::target::{AUDIT_CONTEXT_FILE, BASELINE_FILE, MANIFEST, PROOF_FILE, REGRESSIONS_FOLDER};
use bulwark_manifest::SAMPLES_FOLDER;
use bulwark_redact::is_secret_name;
use serde_json::Value;

use crate::installs;
use crate::installs::{is_virtualenv, sorted_entries};

/// Folders and files of version control, caches and editors, which no agent takes its behaviour from.
const IGNORED_NAMES: [&str; 9] =
    [".git", ".hg", ".svn", ".bulwark", "__pycache__", ".cache", ".idea", ".vscode", ".DS_Store"];
const IGNORED_EXTENSIONS: [&str; 4] = ["log", "pyc", "swp", "tsbuildinfo"];
/// The files and folders that Bulwark writes into a target's folder, and never gives to the agent.
const RESULT_NAMES: [&str; 5] =
    [SAMPLES_FOLDER, REGRESSIONS_FOLDER, BASELINE_FILE, PROOF_FILE, AUDIT_CONTEXT_FILE];
/// Text that marks a line of a Python package's `RECORD` as one that differs between machines.
const MACHINE_SPECIFIC: [&str; 5] = ["../", "__editable__", ".pth,", ".dist-info/", ".pyc,"];
const CHUNK_BYTES: u64 = 1 << 20;

/// Hashes files under relative names, so that two checkouts of one target agree.
#[derive(Default)]
struct TreeHasher {
    hasher: Hasher,
    /// The paths already visited, with links resolved.
    seen: BTreeSet<PathBuf>,
    bytes: u64,
}

/// Hashes the agent's variables and files. Returns `None` if the files exceed the limits.
pub(super) fn digest(target: &Target) -> Option<Digest> {
    let folder = target.files.folder()?.canonicalize().ok()?;
    let workdir = installs::workdir(target).unwrap_or(folder.clone());
    let mut walk =
        TreeHasher { seen: RESULT_NAMES.map(|name| folder.join(name)).into(), ..TreeHasher::default() };
    for (name, value) in installs::agent_env(target) {
        // Skip secrets, since rotating one does not change behaviour.
        if !is_secret_name(&name) {
            walk.hasher.bytes(name).bytes(value);
        }
    }
    walk.add(&folder, Path::new("target"))?;
    walk.add(&workdir, Path::new("workdir"))?;
    let program = installs::program(target, &workdir).filter(|program| program.starts_with(&workdir));
    let named = installs::named_paths(target, &workdir).into_iter().map(|path| workdir.join(path));
    for path in named.chain(program).filter(|path| *path != std::env::temp_dir() && !is_toolchain(path)) {
        // Hash a script's whole folder, since it may import the files beside it.
        let is_script = is_code(&path.to_string_lossy());
        let beside = path.parent().filter(|parent| is_script && *parent != std::env::temp_dir());
        if path.is_dir() || !is_virtualenv_program(&path) {
            walk.add(beside.unwrap_or(&path), Path::new("named"))?;
        }
    }
    for (file, name) in repository_files(&workdir) {
        walk.add(&file, &name)?;
    }
    for above in workdir.ancestors() {
        walk.add(&above.join("node_modules"), Path::new("node_modules"))?;
        walk.add(&above.join(".env"), Path::new(".env"))?;
    }
    for prefix in installs::python_prefixes(target, &workdir) {
        walk.add_python(&prefix)?;
    }
    Some(walk.hasher.digest())
}

/// Whether the folder holds a language or system libraries, as in `PYENV_ROOT` or `LD_LIBRARY_PATH`.
fn is_toolchain(folder: &Path) -> bool {
    let has_programs = ["bin", "shims", "versions"].iter().any(|name| folder.join(name).is_dir());
    let has_source = [".git", "package.json", "pyproject.toml"].iter().any(|name| folder.join(name).exists());
    let is_version_manager = folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with('.'));
    let is_library = |file: &PathBuf| file.extension().is_some_and(|kind| kind == "so" || kind == "dylib");
    let has_libraries = || sorted_entries(folder).iter().any(is_library);
    (has_programs && (is_version_manager || !has_source) && !is_virtualenv(folder))
        || (folder.iter().any(|part| part == "lib" || part == "lib64") && has_libraries())
}

/// Whether the file is a virtualenv's program, whose first line holds a path specific to this machine.
fn is_virtualenv_program(file: &Path) -> bool {
    file.ancestors().nth(2).is_some_and(is_virtualenv)
}

/// Lists the enclosing repository's files that git does not ignore, as (full path, relative path).
fn repository_files(folder: &Path) -> Vec<(PathBuf, PathBuf)> {
    let Some(root) = folder.ancestors().find(|above| above.join(".git").exists()) else { return Vec::new() };
    let arguments = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"];
    let Ok(output) = Command::new("git").args(arguments).current_dir(root).output() else {
        return Vec::new();
    };
    let listed = String::from_utf8_lossy(&output.stdout);
    let names: BTreeSet<_> = listed.split('\0').map(Path::new).collect();
    let is_skipped = |folder: &Path| {
        is_ignored(folder)
            || is_virtualenv(folder)
            || folder.ends_with("node_modules")
            || is_results_folder(folder)
    };
    let is_wanted = |name: &&Path| {
        let mut folders = name.ancestors().skip(1).map(|folder| root.join(folder));
        !name.as_os_str().is_empty() && !folders.any(|folder| folder != root && is_skipped(&folder))
    };
    names.into_iter().filter(is_wanted).map(|name| (root.join(name), name.into())).collect()
}

fn is_results_folder(folder: &Path) -> bool {
    RESULT_NAMES.iter().any(|name| folder.ends_with(name)) && folder.with_file_name(MANIFEST).is_file()
}

fn is_ignored(path: &Path) -> bool {
    IGNORED_NAMES.iter().any(|name| path.ends_with(name))
        || path.extension().is_some_and(|found| IGNORED_EXTENSIONS.iter().any(|idle| found == *idle))
        || is_out_folder(path)
        || (path.join("CACHEDIR.TAG").exists() && !is_virtualenv(path))
}

/// Whether the folder is one that `--out` made to keep runs in.
fn is_out_folder(folder: &Path) -> bool {
    ["runs", "tmp"].iter().all(|name| folder.join(name).is_dir())
        && fs::read(folder.join(".gitignore")).is_ok_and(|ignored| ignored == b"*\n")
}

/// Whether the file is Bulwark's own JSON or SARIF output, which a user saved beside the agent.
fn is_report(file: &Path, bytes: u64) -> bool {
    let is_json = file.extension().is_some_and(|found| found == "json" || found == "sarif");
    let parsed = || serde_json::from_slice::<Value>(&fs::read(file).ok()?).ok();
    (is_json && bytes <= MAX_TEXT_FILE_BYTES).then(parsed).flatten().is_some_and(|report| {
        let tool = report["runs"][0]["tool"]["driver"]["name"].as_str().unwrap_or_default();
        (report["schema"].is_u64() && (report["target"].is_string() || report["conclusion"].is_object()))
            || tool.eq_ignore_ascii_case("bulwark")
    })
}

impl TreeHasher {
    /// Adds a file or a whole folder, unless it was already added. Returns `None` past the limits.
    fn add(&mut self, path: &Path, name: &Path) -> Option<()> {
        let Some(real) = path.canonicalize().ok().filter(|_| !is_ignored(path)) else { return Some(()) };
        if is_virtualenv(&real) {
            return self.add_python(&real);
        }
        if !self.seen.insert(real.clone()) {
            return Some(());
        }
        if self.seen.len() > MAX_FINGERPRINT_FILES {
            None
        } else if path.ends_with("node_modules") {
            self.add_node_modules(&real, name)
        } else if real.is_dir() {
            sorted_entries(&real).iter().try_for_each(|entry| self.add(entry, &name.join(entry.file_name()?)))
        } else {
            self.add_file(&real, name)
        }
    }

    fn add_file(&mut self, file: &Path, name: &Path) -> Option<()> {
        // The shell makes an empty file before Bulwark prints to it. A pipe or a device has no length either.
        let bytes = file.metadata().map_or(0, |metadata| metadata.len());
        if bytes == 0 || !file.is_file() || is_report(file, bytes) {
            return Some(());
        }
        self.bytes = Some(self.bytes + bytes).filter(|total| *total <= MAX_FINGERPRINT_BYTES)?;
        self.hasher.bytes(name.as_os_str().as_encoded_bytes()).number(bytes);
        // The agent cannot read a file that Bulwark cannot.
        let Ok(mut opened) = fs::File::open(file) else { return Some(()) };
        for _ in 0..bytes.div_ceil(CHUNK_BYTES) {
            let mut chunk = Vec::new();
            opened.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk).ok()?;
            self.hasher.bytes(chunk);
        }
        Some(())
    }

    /// Hashes each installed package's `package.json`, and all the files of each linked package.
    fn add_node_modules(&mut self, modules: &Path, name: &Path) -> Option<()> {
        installs::node_packages(modules).iter().try_for_each(|package| {
            let name = name.join(package.strip_prefix(modules).ok()?);
            self.add(&installs::linked_source(package).unwrap_or(package.join("package.json")), &name)
        })
    }

    /// Hashes each editable package's files, and the checksums that the installer listed for the others.
    fn add_python(&mut self, prefix: &Path) -> Option<()> {
        if !self.seen.insert(prefix.into()) {
            return Some(());
        }
        for site in installs::site_folders(prefix) {
            let local = installs::local_installs(&site);
            // The system's own packages differ between machines, and are seldom an agent's.
            let listed = match is_virtualenv(prefix) {
                true => sorted_entries(&site),
                false => local.iter().filter_map(|install| install.dist_info.clone()).collect(),
            };
            let is_portable = |line: &&str| !MACHINE_SPECIFIC.iter().any(|marker| line.contains(marker));
            for package in listed {
                let record = fs::read_to_string(package.join("RECORD")).unwrap_or_default();
                record.lines().filter(is_portable).for_each(|line| _ = self.hasher.bytes(line));
            }
            for install in local.iter().filter(|install| install.dist_info.is_none()) {
                self.add(&install.source, Path::new("editable"))?;
            }
        }
        Some(())
    }
}
