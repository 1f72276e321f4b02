//! A private copy of the project, and the running of tools on it in a sandbox.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bulwark_common::InputError;
use bulwark_common::temp::TempFolder;
use bulwark_common::text::regex;
use bulwark_redact::without_secrets;
use bulwark_sandbox::{Isolation, Program, Settings, run_to_end};
use serde::Deserialize;
use walkdir::WalkDir;

use crate::limits::{BUILD_LIMIT, LOG_CHARS, MAX_COPIED_BYTES, MAX_FILES};
use crate::project::{FOUNDRY_CONFIG, Project, is_installed, is_left_out, too_many_files};
use crate::tools::Tool;
use crate::variables::passed_variables;

/// Every tool builds with these, so that each finds the others' build in the cache.
const FIXED_VARIABLES: [(&str, &str); 13] = [
    ("NO_COLOR", "1"),
    ("FOUNDRY_OUT", "out"),
    ("FOUNDRY_CACHE", "true"),
    ("FOUNDRY_CACHE_PATH", "cache"),
    ("FOUNDRY_BUILD_INFO_PATH", BUILD_INFO),
    ("FOUNDRY_FORCE", "false"),
    ("FOUNDRY_OFFLINE", "true"),
    ("FOUNDRY_AST", "true"),
    ("FOUNDRY_EXTRA_OUTPUT", r#"["storageLayout","metadata"]"#),
    ("FOUNDRY_DENY", "never"),
    ("FOUNDRY_LINT_LINT_ON_BUILD", "false"),
    ("FOUNDRY_VERBOSITY", "0"),
    ("FOUNDRY_DYNAMIC_TEST_LINKING", "false"),
];

pub const BUILD_INFO: &str = "out/build-info";
pub const MODEL_FILE: &str = "BulwarkModel.sol";
const GENERATED_FOLDER: &str = "bulwark-generated";

/// How Forge, Slither and Halmos are confined.
pub struct ToolOptions {
    /// Bulwark's own program.
    pub supervisor: PathBuf,
    pub isolation: Isolation,
    /// Whether the project's own tests may run commands. A model's never may.
    pub allows_ffi: bool,
}

/// Who wrote the Solidity that a tool is about to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    Project,
    Model,
}

/// The part of `forge config` that the audit needs.
#[derive(Default, Deserialize)]
pub struct ForgeConfig {
    pub src: String,
    pub test: String,
    pub invariant: InvariantConfig,
    ffi: bool,
    fs_permissions: Vec<serde_json::Value>,
}

#[derive(Default, Deserialize)]
pub struct InvariantConfig {
    pub runs: u64,
    pub depth: u64,
}

pub struct Workspace {
    pub root: PathBuf,
    pub config: ForgeConfig,
    /// The text of `foundry.toml` for the project's tests, and for a model's.
    config_texts: [String; 2],
    /// The variables that the settings give to the project's own tests.
    own_variables: BTreeMap<String, String>,
    supervisor: PathBuf,
    sandbox: Settings,
    is_model_confined: Cell<bool>,
    _temporary: TempFolder,
}

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_dir as symlink;

fn copy_project(project: &Project, root: &Path) -> Result<()> {
    let mut entries = WalkDir::new(&project.root).follow_links(true).into_iter();
    let (mut files, mut bytes) = (0, 0);
    while let Some(entry) = entries.next() {
        // A link that leads nowhere is left out, and Forge reports it if it matters.
        let Ok(entry) = entry else { continue };
        let place = root.join(entry.path().strip_prefix(&project.root)?);
        if is_left_out(&entry) || is_installed(&entry) {
            if entry.file_type().is_dir() {
                entries.skip_current_dir();
            }
            if !is_left_out(&entry) {
                symlink(entry.path(), place)?;
            }
        } else if entry.file_type().is_dir() {
            fs::create_dir_all(place)?;
        } else if entry.file_type().is_file() {
            (files, bytes) = (files + 1, bytes + entry.metadata()?.len());
            ensure!(files <= MAX_FILES, too_many_files(&project.root));
            let too_large = || {
                InputError::new(format!("the project is over the limit of {} GiB", MAX_COPIED_BYTES >> 30))
            };
            ensure!(bytes <= MAX_COPIED_BYTES, too_large());
            fs::copy(entry.path(), place)
                .with_context(|| format!("cannot copy {}", entry.path().display()))?;
        }
    }
    for path in project.outside_paths() {
        symlink(project.root.join(&path), root.join(&path))?;
    }
    Ok(())
}

/// Writes a file of the copy, which may be read-only as its original was.
fn replace(path: &Path, text: &str) -> std::io::Result<()> {
    let _ = fs::remove_file(path);
    fs::write(path, text)
}

/// Removes the switches with which a project turns on Halmos's `ffi`, since no flag can turn it off.
fn remove_halmos_ffi(root: &Path) -> Result<()> {
    let switch = regex(r#"(?m)^\s*"?ffi"?\s*=\s*true|\s--ffi?\b"#);
    for entry in WalkDir::new(root).into_iter().flatten().filter(|entry| entry.file_type().is_file()) {
        let name = entry.file_name().to_string_lossy();
        if (name == "halmos.toml" || name.ends_with(".sol"))
            && let Ok(text) = fs::read_to_string(entry.path())
            && (name == "halmos.toml" || text.contains("@custom:halmos"))
        {
            replace(entry.path(), &switch.replace_all(&text, ""))?;
        }
    }
    Ok(())
}

/// Returns a `foundry.toml` with these settings in every profile. No variable can override `ffi` or `fs_permissions`.
fn with_settings(text: &str, settings: toml::Table) -> Result<String> {
    let mut config: toml::Table = text.parse()?;
    let profiles = config.entry("profile").or_insert(toml::Table::new().into());
    let profiles = profiles.as_table_mut().context("`profile` in foundry.toml is no table")?;
    profiles.entry("default").or_insert(toml::Table::new().into());
    for profile in profiles.iter_mut().filter_map(|(_, profile)| profile.as_table_mut()) {
        // Projects often keep their slow tests out of a plain `forge test`, and those are the ones to run.
        profile.retain(|key, _| !key.trim_start_matches("no_").starts_with("match_"));
        profile.extend(settings.clone());
    }
    Ok(config.to_string())
}

impl Workspace {
    /// Copies the project.
    pub fn new(project: &Project, options: &ToolOptions) -> Result<Self> {
        let ToolOptions { ref supervisor, isolation, allows_ffi } = *options;
        let temporary = TempFolder::new("contracts")?;
        let folder = temporary.path().canonicalize()?;
        // The copy has the project's whole path, so that a path that starts with `..` has somewhere to lead.
        let root = folder.join(project.root.components().skip(1).collect::<PathBuf>());
        copy_project(project, &root)?;
        if !allows_ffi {
            remove_halmos_ffi(&root)?;
        }
        let text = project.files.read_source(FOUNDRY_CONFIG)?.text.clone();
        let (kept, workdir) = (vec![folder.clone()], root.clone());
        let mut workspace = Self {
            config_texts: [
                with_settings(&text, toml::toml! { ffi = allows_ffi })?,
                with_settings(&text, toml::toml! { ffi = false fs_permissions = [] })?,
            ],
            config: ForgeConfig::default(),
            own_variables: project.settings.env.clone(),
            supervisor: supervisor.into(),
            sandbox: Settings { isolation, folder, workdir, kept, ..Settings::default() },
            root,
            is_model_confined: Cell::new(false),
            _temporary: temporary,
        };
        workspace.config = workspace.read_config(Author::Project)?;
        if workspace.config.ffi && !allows_ffi {
            let message = "a setting outside the project's foundry.toml turns on `ffi`";
            bail!(InputError::new(message).hint("remove it, or add `--allow-ffi`"));
        }
        Ok(workspace)
    }

    fn read_config(&self, author: Author) -> Result<ForgeConfig> {
        let output = self.run(Tool::Forge, &["config", "--json"], author, &[], BUILD_LIMIT)?;
        let output = output.context("`forge config` did not end")?;
        let refusal =
            |_| InputError::new(format!("Forge cannot read its configuration: {}", self.log(&output)));
        Ok(serde_json::from_slice(&output.stdout).map_err(refusal)?)
    }

    /// Fails unless Forge itself reports that a model's test gets neither `ffi` nor files.
    fn check_model_is_confined(&self) -> Result<()> {
        if self.is_model_confined.get() {
            return Ok(());
        }
        let config = self.read_config(Author::Model)?;
        if config.ffi || !config.fs_permissions.is_empty() {
            let message = "Forge's configuration would let a model's test use files or `ffi`";
            bail!(
                InputError::new(message).hint("set `fs_permissions` only in the project's own foundry.toml")
            );
        }
        self.is_model_confined.set(true);
        Ok(())
    }

    /// Runs a tool in the copy. Returns `None` if it was killed at the time limit.
    pub fn run(
        &self,
        tool: Tool,
        arguments: &[&str],
        author: Author,
        variables: &[(&str, String)],
        limit: Duration,
    ) -> Result<Option<Output>> {
        replace(&self.root.join(FOUNDRY_CONFIG), &self.config_texts[author as usize])?;
        let mut environment = passed_variables();
        if author == Author::Project {
            environment.extend(self.own_variables.iter().map(|(name, value)| (name.into(), value.into())));
        }
        environment.extend(FIXED_VARIABLES.map(|(name, value)| (name.into(), value.into())));
        environment.extend(variables.iter().map(|(name, value)| (name.into(), value.into())));
        let program = tool.find().with_context(|| format!("`{}` is not on PATH", tool.program()))?;
        let words = [program.to_string_lossy().into()]
            .into_iter()
            .chain(arguments.iter().map(|word| word.to_string()));
        run_to_end(&self.supervisor, &self.sandbox, &Program::new(words.collect(), environment), limit)
    }

    /// Returns what a tool printed, with no colour, no secret and no path of the copy.
    pub fn printed(&self, output: &Output) -> String {
        let text = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes)).join("\n");
        let text = regex(r"\x1b\[[0-9;]*m").replace_all(&text, "");
        without_secrets(text.replace(&format!("{}/", self.root.display()), "").trim())
    }

    /// Returns the end of what a tool printed.
    pub fn log(&self, output: &Output) -> String {
        let text = self.printed(output);
        text[text.char_indices().nth_back(LOG_CHARS).map_or(0, |(at, _)| at)..].into()
    }

    /// Returns the path, from the root, of a file that Bulwark or a model wrote.
    pub fn generated_path(&self, name: &str) -> String {
        format!(
            "{}/{GENERATED_FOLDER}/{name}",
            self.config.test.trim_start_matches("./").trim_end_matches('/')
        )
    }

    /// Puts these files among the project's tests, in place of any that were put there before.
    pub fn set_generated(&self, files: &BTreeMap<String, String>) -> Result<()> {
        if files.contains_key(MODEL_FILE) {
            self.check_model_is_confined()?;
        }
        let folder = self.root.join(self.generated_path(""));
        let nearest = folder.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default();
        if !nearest.starts_with(&self.root) {
            bail!(
                InputError::new("Forge's `test` folder is outside the project")
                    .hint("move it inside, and set `test` to it")
            );
        }
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            // Without its artifacts, Forge compiles a file again even if the next text is the same.
            let _ = fs::remove_dir_all(self.root.join("out").join(entry.file_name()));
            fs::remove_file(entry.path())?;
        }
        fs::create_dir_all(&folder)?;
        Ok(files.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?)
    }
}
