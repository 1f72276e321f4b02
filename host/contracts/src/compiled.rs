//! Builds the project, and reads what the compiler made of it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use bulwark_common::InputError;
use bulwark_common::text::{clip, excerpt, regex};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;

use crate::ast::{self, Definitions, items, text};
use crate::calldata::parameter_types;
use crate::limits::{BUILD_LIMIT, LOG_CHARS};
use crate::project::Project;
use crate::scope::{Origin, origin_of, shown_path};
use crate::tools::Tool;
use crate::workspace::{Author, BUILD_INFO, Workspace};

const QUOTED_CHARS: usize = 160;

/// One run of the compiler, in the build-info format. Ids in its syntax trees hold only within it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Build {
    solc_version: String,
    input: Input,
    output: Output,
}

#[derive(Deserialize)]
struct Input {
    sources: BTreeMap<String, SourceText>,
}

#[derive(Deserialize)]
struct SourceText {
    content: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Output {
    sources: BTreeMap<String, SourceTree>,
    contracts: BTreeMap<String, BTreeMap<String, Artifact>>,
}

#[derive(Deserialize)]
struct SourceTree {
    id: usize,
    #[serde(default)]
    ast: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Artifact {
    abi: Value,
    evm: Evm,
    pub storage_layout: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Evm {
    bytecode: Bytecode,
    method_identifiers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Bytecode {
    object: String,
}

#[derive(Clone)]
pub struct Contract {
    pub name: String,
    /// The file's name for the compiler, by which a test can import it.
    pub file: String,
    pub origin: Origin,
    pub is_library: bool,
    /// Its own name, and those of the contracts that it inherits from.
    pub bases: Vec<String>,
    /// The code that deploys it, in hex. It is empty if the contract is abstract.
    pub code: String,
    /// The selector of each function, in hex, by signature.
    pub selectors: BTreeMap<String, String>,
    pub abi: Value,
}

/// Returns the name in a signature such as `withdraw(uint256)`.
pub fn function_name(signature: &str) -> &str {
    signature.split('(').next().unwrap_or_default()
}

impl Contract {
    /// Whether this data deploys the contract. Constructor arguments follow the code, and libraries' addresses fill its gaps.
    pub fn is_deployed_by(&self, data: &str) -> bool {
        // The gap for an address is `__$`, 34 digits of a hash, and `$__`.
        let mut at = 0;
        let mut fits = |(index, part): (usize, &str)| {
            let (start, is_gap) = (at, index % 2 == 1);
            at += part.len() + if is_gap { 4 } else { 0 };
            is_gap || data.get(start..at) == Some(part)
        };
        !self.code.is_empty() && self.code.split("__").enumerate().all(&mut fits)
    }

    /// Returns the entry of a function in the contract's ABI.
    pub fn abi_of(&self, signature: &str) -> &Value {
        let is_it =
            |item: &&Value| text(item, "name").to_owned() + &parameter_types(&item["inputs"]) == signature;
        items(&self.abi).iter().filter(|item| item["type"] == "function").find(is_it).unwrap_or(&Value::Null)
    }

    pub fn function_with(&self, selector: &str) -> Option<&str> {
        self.selectors.iter().find(|(_, own)| *own == selector).map(|(signature, _)| function_name(signature))
    }
}

impl Build {
    fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path)?;
        let mut reader = serde_json::Deserializer::from_slice(&bytes);
        reader.disable_recursion_limit();
        Self::deserialize(&mut reader).context("cannot read the build-info file that Forge wrote")
    }

    /// Whether a failed `assert` reverts with `Panic(1)`, as it does from Solidity 0.8 on.
    pub fn asserts_panic(&self) -> bool {
        !["0.4.", "0.5.", "0.6.", "0.7."].iter().any(|old| self.solc_version.starts_with(old))
    }

    pub fn definitions(&self) -> Definitions<'_> {
        Definitions::new(self.output.sources.values().map(|source| &source.ast))
    }

    /// Yields each file's name and its syntax tree.
    pub fn trees(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.output.sources.iter().map(|(file, source)| (file.as_str(), &source.ast))
    }

    /// Yields the file, the syntax tree and the artifact of each contract that this run compiled.
    pub fn contracts(&self) -> impl Iterator<Item = (&str, &Value, &Artifact)> {
        self.trees()
            .flat_map(|(file, tree)| items(&tree["nodes"]).iter().map(move |node| (file, node)))
            .filter_map(|(file, node)| {
                let artifact = self.output.contracts.get(file)?.get(text(node, "name"))?;
                (ast::kind(node) == "ContractDefinition").then_some((file, node, artifact))
            })
    }

    pub fn source(&self, file: &str) -> &str {
        self.input.sources.get(file).map_or("", |source| &source.content)
    }

    fn file_of(&self, node: &Value) -> &str {
        let id = ast::span(node)[2];
        self.output.sources.iter().find(|(_, source)| source.id == id).map_or("", |(file, _)| file)
    }

    pub fn code(&self, node: &Value) -> &str {
        let [start, length, _] = ast::span(node);
        self.source(self.file_of(node)).get(start..start.saturating_add(length)).unwrap_or_default()
    }

    /// Returns the start of a node's source, on one line.
    pub fn quote(&self, node: &Value) -> String {
        excerpt(self.code(node), QUOTED_CHARS)
    }

    /// Returns where a node starts, as `file:line`.
    pub fn location(&self, project: &Project, node: &Value) -> String {
        let file = self.file_of(node);
        let line =
            self.source(file).bytes().take(ast::span(node)[0]).filter(|byte| *byte == b'\n').count() + 1;
        format!("{}:{line}", shown_path(project, file))
    }
}

/// Shortens what a failed build printed. The compiler mixes its errors with any number of warnings.
fn errors_first(printed: &str) -> String {
    let from_failure = &printed[printed.find("Error").unwrap_or(0)..];
    let messages = from_failure.split("\n\n").filter(|message| !message.starts_with("Warning"));
    clip(&messages.format("\n\n").to_string(), LOG_CHARS)
}

/// What one `forge build` compiled. A later one compiles only what has changed.
pub struct Compiled {
    pub builds: Vec<Build>,
    pub contracts: Vec<Contract>,
}

impl Compiled {
    /// Builds what has changed. The inner error is the compiler's.
    pub fn build(project: &Project, workspace: &Workspace) -> Result<Result<Self, String>> {
        let folder = workspace.root.join(BUILD_INFO);
        let list = || folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let dated =
            || list().map(|path| (path.metadata().and_then(|it| it.modified()).ok(), path)).collect_vec();
        let before = dated();
        let Some(output) =
            workspace.run(Tool::Forge, &["build", "--build-info"], Author::Project, &[], BUILD_LIMIT)?
        else {
            return Ok(Err(format!("it took more than {} minutes", BUILD_LIMIT.as_secs() / 60)));
        };
        // The `forge` of npm's package exits with 0 even if it fails.
        if !output.status.success()
            || regex(r"(?m)^Error\b").is_match(&String::from_utf8_lossy(&output.stderr))
        {
            return Ok(Err(errors_first(&workspace.printed(&output))));
        }
        let new = dated().into_iter().filter(|file| !before.contains(file)).map(|(_, path)| path).sorted();
        let builds: Vec<_> = new.map(|path| Build::read(&path)).try_collect()?;
        let mut contracts = Vec::new();
        for build in &builds {
            let definitions = build.definitions();
            contracts.extend(build.contracts().map(|(file, node, artifact)| Contract {
                name: text(node, "name").into(),
                file: file.into(),
                origin: origin_of(project, workspace, file),
                is_library: text(node, "contractKind") == "library",
                bases: definitions.bases(node).into_iter().map(|base| text(base, "name").into()).collect(),
                code: artifact.evm.bytecode.object.trim_start_matches("0x").into(),
                selectors: artifact.evm.method_identifiers.clone(),
                abi: artifact.abi.clone(),
            }));
        }
        Ok(Ok(Self { builds, contracts }))
    }

    /// Builds the project as its owners wrote it, and checks the settings against it.
    pub fn of_project(project: &Project, workspace: &Workspace) -> Result<Self> {
        let compiled = Self::build(project, workspace)?.map_err(|log| {
            // An error is shown on one line, where the compiler's quotes of the source make no sense.
            let log = regex(r"(?m)^[ \d]*\|.*|Error: (Compiler run failed:)?").replace_all(&log, "");
            InputError::new(format!("`forge build` fails: {log}"))
                .hint("make `forge build` pass in the project first, since the audit can download no compiler or library")
        })?;
        let in_scope = compiled.in_scope().map(|contract| &contract.name).collect_vec();
        if in_scope.is_empty() {
            bail!(
                InputError::new("no contract is in scope")
                    .hint("correct `scope` and `exclude` in bulwark.toml, or Forge's `src`")
            );
        }
        let settings = &project.settings;
        if let Some(path) =
            settings.scope.iter().chain(&settings.exclude).find(|path| !project.root.join(path).exists())
        {
            bail!(InputError::new(format!(
                "bulwark.toml names `{path}`, and there is no such file or folder"
            )));
        }
        if let Some(name) = settings.core.iter().find(|name| !in_scope.contains(name)) {
            bail!(
                InputError::new(format!("`core` names `{name}`, which is no contract in scope"))
                    .suggest(name, in_scope)
            );
        }
        Ok(compiled)
    }

    pub fn in_scope(&self) -> impl Iterator<Item = &Contract> {
        self.contracts.iter().filter(|contract| contract.origin == Origin::Scope)
    }

    pub fn source(&self, file: &str) -> &str {
        self.builds.iter().map(|build| build.source(file)).find(|text| !text.is_empty()).unwrap_or_default()
    }

    /// Finds a contract's function, which may be inherited. Returns its build, the contract's syntax tree and its own.
    pub fn function(&self, contract: &Contract, name: &str) -> Option<(&Build, &Value, &Value)> {
        self.builds.iter().find_map(|build| {
            let mut all = build.contracts();
            let (_, node, _) =
                all.find(|(file, node, _)| *file == contract.file && text(node, "name") == contract.name)?;
            let mut members =
                build.definitions().bases(node).into_iter().flat_map(|base| items(&base["nodes"]));
            let is_named = |member: &&Value| text(member, "name") == name || text(member, "kind") == name;
            members
                .find(|member| ast::kind(member) == "FunctionDefinition" && is_named(member))
                .map(|found| (build, node, found))
        })
    }
}
