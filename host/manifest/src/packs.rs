//! Finds a target's packs and playbooks: built in, dropped into its folders, or named by `--pack`.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::limits::{MAX_COMPONENT_BYTES, MAX_ITEMS, MAX_PACKS, MAX_TEXT_FILE_BYTES};
use bulwark_common::source::{Origin, SourceFile};
use bulwark_core::fault::DefinedIn;
use bulwark_core::target::Pack;
use bulwark_core::trace::Role;

use crate::schema;
use crate::validate::InputResult;

pub const FAULTS_FOLDER: &str = "faults";
pub const PLAYBOOKS_FOLDER: &str = "playbooks";
const STANDARD: &str = "standard";

/// A component's description of one of its layers.
pub struct PackLayer {
    pub name: String,
    pub role: Role,
    pub summary: String,
    pub on: Vec<String>,
    pub apis: Vec<String>,
    pub group: Option<String>,
}

/// Given a component's name and bytes, lists its layers or says why it is refused.
pub type DescribeComponent<'a> = &'a dyn Fn(&str, &[u8]) -> InputResult<Vec<PackLayer>>;

/// Where packs come from, apart from the target's own folders.
#[derive(Clone, Copy)]
pub struct PackSources<'a> {
    /// The built-in packs, as (name, TOML text).
    pub built_in: &'static [(&'static str, &'static str)],
    /// The arguments of `--pack`: files, folders, and names of built-in packs.
    pub named: &'a [PathBuf],
    pub describe: DescribeComponent<'a>,
    /// Whether a rule that has no check and fits no pattern is left for the rule compiler, not refused.
    pub defers_rules: bool,
}

/// The faults and candidates of one pack or of the manifest, parsed but not yet validated.
pub struct ParsedPack {
    /// The pack's name, which prefixes a fault's name if another fault already has that name.
    pub name: String,
    pub provenance: DefinedIn,
    /// Whether its faults run without being named.
    pub is_enabled: bool,
    pub faults: Vec<toml::Table>,
    pub candidates: Vec<schema::Candidate>,
    pub root: Origin,
}

fn has_extension(file: &str, wanted: &str) -> bool {
    Path::new(file).extension().is_some_and(|found| found.eq_ignore_ascii_case(wanted))
}

/// Whether `file` names a pack. A `Cargo.toml` does not, since a pack's source may be beside it.
fn is_pack(file: &str) -> bool {
    let is_pack_type = has_extension(file, "toml") || has_extension(file, "wasm");
    is_pack_type && !file.contains('/') && file != "Cargo.toml"
}

fn unreadable(file: impl Display, error: impl Display) -> InputError {
    InputError::new(format!("cannot read {file}: {error}"))
}

fn read_pack_bytes(files: &Files, file: &str) -> InputResult<Arc<[u8]>> {
    let limit = if has_extension(file, "wasm") { MAX_COMPONENT_BYTES } else { MAX_TEXT_FILE_BYTES };
    files.read(file, limit).map(Arc::from).map_err(|error| unreadable(files.display(file), error))
}

/// Reads the pack at `path`, or all the packs in it if it is a folder.
fn read_external_packs(path: &Path) -> InputResult<Vec<Pack>> {
    let real = path.canonicalize().map_err(|error| unreadable(path.display(), error))?;
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let pack = |files: &Files, file: &str, path: PathBuf| {
        let bytes = read_pack_bytes(files, file)?;
        Ok(Pack { file: format!("{FAULTS_FOLDER}/{}", name(&path)), bytes, external_path: Some(path) })
    };
    let packs = match real.parent().filter(|_| !real.is_dir()) {
        Some(folder) if is_pack(&name(path)) => vec![pack(&Files::open(folder)?, &name(&real), path.into())?],
        Some(_) => Vec::new(),
        None => {
            let files = Files::open(path)?;
            let listed = files.list("").into_iter().filter(|file| is_pack(file));
            listed.map(|file| pack(&files, &file, path.join(&file))).collect::<InputResult<_>>()?
        }
    };
    if packs.is_empty() {
        let error = InputError::new(format!("{} is not a pack", path.display()));
        return Err(error.hint("a pack is a .toml or a .wasm file, or a folder of those"));
    }
    Ok(packs)
}

impl PackSources<'_> {
    pub const NONE: Self = Self {
        built_in: &[],
        named: &[],
        defers_rules: false,
        describe: &|file, _| Err(InputError::new(format!("{file} cannot be loaded here"))),
    };

    /// Whether `path` names a built-in pack. An existing file with that name takes precedence.
    pub fn is_built_in(&self, path: &Path) -> bool {
        !path.is_file() && self.built_in.iter().any(|(name, _)| path == Path::new(name))
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.built_in.iter().map(|(name, _)| *name)
    }

    /// Reads the packs in the target's folders, then those that `--pack` named.
    pub(crate) fn read_packs(&self, files: &Files) -> InputResult<Vec<Pack>> {
        let mut packs = Vec::new();
        for folder in [FAULTS_FOLDER, PLAYBOOKS_FOLDER] {
            let is_direct = |file: &String| file.strip_prefix(&format!("{folder}/")).is_some_and(is_pack);
            for file in files.list_with_links(folder).into_iter().filter(is_direct).take(MAX_PACKS + 1) {
                packs.push(Pack { bytes: read_pack_bytes(files, &file)?, file, external_path: None });
            }
        }
        for path in self.named.iter().filter(|path| !self.is_built_in(path)) {
            let is_bare_name = !path.exists() && path.extension().is_none();
            let suggest = |error: InputError| {
                if is_bare_name { error.suggest(&path.to_string_lossy(), self.names()) } else { error }
            };
            for pack in read_external_packs(path).map_err(suggest)? {
                if packs.iter().any(|known| known.bytes == pack.bytes) {
                    continue;
                }
                if packs.iter().any(|known| known.file == pack.file) {
                    let message = format!("{} has the same file name as another pack", path.display());
                    return Err(InputError::new(message).hint("rename one of them"));
                }
                packs.push(pack);
            }
        }
        if packs.len() > MAX_PACKS {
            return Err(InputError::new(format!("a target has at most {MAX_PACKS} packs and playbooks")));
        }
        Ok(packs)
    }

    /// Parses the built-in packs. One is enabled if the manifest or `--pack` names it, or it is the default.
    pub(crate) fn parse_built_in_packs(
        &self,
        listed: &[String],
        by_default: bool,
        origin: &Origin,
    ) -> InputResult<Vec<ParsedPack>> {
        if let Some(index) = listed.iter().position(|name| self.names().all(|known| known != name)) {
            let message = format!("there is no built-in pack called `{}`", listed[index]);
            return Err(origin.key(index).error(message).suggest(&listed[index], self.names()));
        }
        let parse = |&(name, text): &(&'static str, &str)| {
            let is_enabled = listed.iter().any(|listed| listed == name)
                || self.named.iter().any(|path| path == Path::new(name) && self.is_built_in(path))
                || (by_default && name == STANDARD);
            let source = SourceFile::new(format!("the {name} pack"), text);
            Ok(ParsedPack { is_enabled, ..parse_toml_pack(name.into(), DefinedIn::BuiltIn(name), &source)? })
        };
        self.built_in.iter().map(parse).collect()
    }

    pub(crate) fn parse_pack(&self, files: &Files, index: usize, pack: &Pack) -> InputResult<ParsedPack> {
        let external = pack.external_path.as_ref().map(|path| path.display().to_string());
        let shown = external.unwrap_or_else(|| files.display(&pack.file));
        let name = Path::new(&pack.file).file_stem().unwrap_or_default().to_string_lossy().into_owned();
        if !pack.is_component() {
            let source = SourceFile::from_bytes(shown, pack.bytes.to_vec())?;
            return parse_toml_pack(name, DefinedIn::Pack(index), &source);
        }
        let layers = (self.describe)(&shown, &pack.bytes)?;
        if layers.len() > MAX_ITEMS {
            return Err(InputError::new(format!("{shown} describes more than {MAX_ITEMS} layers")));
        }
        let (faults, fixes): (Vec<_>, Vec<_>) =
            layers.into_iter().partition(|layer| layer.role == Role::Fault);
        let candidate = |layer: PackLayer| schema::Candidate {
            uses: Some(layer.name),
            component: Some(pack.file.clone()),
            on: Some(schema::Names::Many(layer.on)),
            ..Default::default()
        };
        Ok(ParsedPack {
            name,
            provenance: DefinedIn::Pack(index),
            is_enabled: true,
            faults: faults.into_iter().map(|layer| fault_table(layer, &pack.file)).collect(),
            candidates: fixes.into_iter().filter(|layer| !layer.on.is_empty()).map(candidate).collect(),
            root: SourceFile::new(shown, "").at(""),
        })
    }
}

pub(crate) fn parse_toml_pack(
    name: String,
    provenance: DefinedIn,
    source: &Arc<SourceFile>,
) -> InputResult<ParsedPack> {
    let (schema::Pack { faults, candidates, .. }, root) = (source.parse()?, source.at(""));
    match faults.len() + candidates.len() {
        0 => Err(root.error("the pack has no [[faults]] and no [[candidates]]")),
        1..=MAX_ITEMS => Ok(ParsedPack { name, provenance, is_enabled: true, faults, candidates, root }),
        _ => Err(root.error(format!("a pack holds at most {MAX_ITEMS} faults and candidates"))),
    }
}

/// Builds the `[[faults]]` table that a manifest would write for a component's fault.
fn fault_table(PackLayer { name, summary, on, apis, group, .. }: PackLayer, file: &str) -> toml::Table {
    let list = |names: Vec<String>| (!names.is_empty()).then(|| names.into());
    let fields: [(&str, Option<toml::Value>); 7] = [
        ("name", Some(name.clone().into())),
        ("use", Some(name.into())),
        ("component", Some(file.into())),
        ("about", (!summary.is_empty()).then(|| summary.into())),
        ("on", list(on)),
        ("api", list(apis)),
        ("group", group.map(Into::into)),
    ];
    fields.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
}
