//! Loads an OpenAPI document in JSON or YAML, with the files that its `$ref`s point to.

use std::collections::BTreeMap;
use std::fmt;

use bulwark_common::InputError;
use bulwark_common::limits::{MAX_IMPORT_BYTES, MAX_IMPORT_FILES};
use bulwark_common::source::SourceFile;
use percent_encoding::percent_decode_str;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::context::ReadRelativeFile;

/// The most nodes that a YAML file may have. Stripe's has about half a million.
const MAX_NODES: usize = 20_000_000;
/// The most `$ref`s that are followed to reach one value.
const MAX_REFERENCES: usize = 64;
const ENDINGS: [&str; 3] = [".json", ".yaml", ".yml"];

pub struct OpenApiDocument {
    /// Each file, or the reason it could not be read, keyed by its path from the main file's folder.
    /// Each `$ref` in them has been rewritten to start with such a path.
    files: BTreeMap<String, Result<Value, InputError>>,
    main_file: String,
}

/// A JSON value read from YAML. An integer that does not fit 64 bits becomes a float, as it does in JSON.
struct YamlValue(Value);

macro_rules! visit_scalars {
    ($($method:ident: $kind:ty => $convert:expr),* $(,)?) => {
        $(fn $method<E>(self, value: $kind) -> Result<YamlValue, E> { Ok(YamlValue($convert(value).into())) })*
    };
}

impl<'de> Visitor<'de> for YamlValue {
    type Value = YamlValue;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a value that JSON can hold")
    }

    visit_scalars! {
        visit_bool: bool => Value::from,
        visit_i64: i64 => Value::from,
        visit_u64: u64 => Value::from,
        visit_f64: f64 => Value::from,
        visit_str: &str => Value::from,
        visit_i128: i128 => |large| large as f64,
        visit_u128: u128 => |large| large as f64,
    }

    fn visit_unit<E>(self) -> Result<YamlValue, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<YamlValue, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.map(|item| item.map(|YamlValue(item)| item)).collect::<Result<_, _>>().map(YamlValue)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<YamlValue, A::Error> {
        let mut fields = Map::new();
        while let Some((name, YamlValue(field))) = entries.next_entry()? {
            fields.insert(name, field);
        }
        Ok(YamlValue(fields.into()))
    }
}

impl<'de> Deserialize<'de> for YamlValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(YamlValue(Value::Null))
    }
}

fn refuse(file: &str, problem: impl fmt::Display) -> InputError {
    InputError::new(format!("{file} is {problem}"))
}

/// Parses a file's text as JSON or YAML.
fn parse(file: &str, text: &str) -> Result<Value, InputError> {
    if text.trim_start().starts_with('{') {
        return serde_json::from_str(text).map_err(|error| refuse(file, format!("not valid JSON: {error}")));
    }
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_nodes: MAX_NODES, max_events: 2 * MAX_NODES, max_total_scalar_bytes: 1 << 30, enforce_alias_anchor_ratio: false, },
        duplicate_keys: serde_saphyr::options::DuplicateKeyPolicy::LastWins,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
        strict_booleans: true,
        with_snippet: false,
    };
    let parsed = serde_saphyr::from_str_with_options(text, options);
    parsed.map(|YamlValue(value)| value).map_err(|error| refuse(file, format!("not valid YAML: {error}")))
}

/// Resolves `link` relative to the file at `from`.
fn resolve_path(from: &str, link: &str) -> String {
    if link.is_empty() || link.contains("://") || link.starts_with('/') {
        return if link.is_empty() { from } else { link }.into();
    }
    let mut parts: Vec<_> = from.split('/').collect();
    parts.pop();
    for part in link.split('/').filter(|part| !["", "."].contains(part)) {
        if part != ".." || parts.pop_if(|last| *last != "..").is_none() {
            parts.push(part);
        }
    }
    parts.join("/")
}

/// Rewrites each `$ref` in the file at `path` to name its file in full, and adds those files to `linked`.
fn qualify_refs(value: &mut Value, path: &str, linked: &mut Vec<String>) {
    if let Some(Value::String(reference)) = value.get_mut("$ref") {
        let plain = percent_decode_str(reference).decode_utf8_lossy().into_owned();
        let (link, pointer) = plain.split_once('#').unwrap_or((&plain, ""));
        let file = resolve_path(path, link);
        *reference = format!("{file}#{pointer}");
        if file != path {
            linked.push(file);
        }
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| qualify_refs(item, path, linked)),
        Value::Object(fields) => fields.values_mut().for_each(|field| qualify_refs(field, path, linked)),
        _ => {}
    }
}

/// Reads and parses a file that a `$ref` names, and adds its size to `total_bytes`.
fn read_linked(path: &str, beside: ReadRelativeFile, total_bytes: &mut u64) -> Result<Value, InputError> {
    if path.contains("://") || path.starts_with('/') || !ENDINGS.iter().any(|ending| path.ends_with(ending)) {
        return Err(InputError::new(format!("`{path}` is not the relative path of a JSON or YAML file")));
    }
    let bytes = beside(path).map_err(|error| InputError::new(error.message))?;
    let file = SourceFile::decode(path.into(), bytes, MAX_IMPORT_BYTES)?;
    *total_bytes += file.text.len() as u64;
    parse(path, &file.text)
}

impl OpenApiDocument {
    pub fn read(
        SourceFile { name, text }: &SourceFile,
        beside: ReadRelativeFile,
    ) -> Result<Self, InputError> {
        let main_file = name.rsplit(['/', '\\']).next().unwrap_or_default().to_owned();
        let (mut root, mut linked, mut total_bytes) = (parse(name, text)?, Vec::new(), text.len() as u64);
        match root.get("openapi").or(root.get("swagger")) {
            Some(_) if root["paths"].is_object() => qualify_refs(&mut root, &main_file, &mut linked),
            Some(_) => return Err(refuse(name, "an OpenAPI document with no `paths`")),
            None => {
                return Err(refuse(
                    name,
                    "not an OpenAPI document: it has no `openapi` or `swagger` version",
                ));
            }
        }
        let mut files = BTreeMap::from([(main_file.clone(), Ok(root))]);
        while let Some(path) = linked.pop() {
            if files.contains_key(&path) {
                continue;
            }
            let mut part = read_linked(&path, beside, &mut total_bytes);
            if let Ok(part) = &mut part {
                qualify_refs(part, &path, &mut linked);
            }
            files.insert(path, part);
            if files.len() > MAX_IMPORT_FILES || total_bytes > MAX_IMPORT_BYTES {
                let limit =
                    format!("over the limit of {MAX_IMPORT_FILES} files or {} MiB", MAX_IMPORT_BYTES >> 20);
                return Err(refuse(name, format!("{limit}, with the files that it refers to")));
            }
        }
        Ok(Self { files, main_file })
    }

    pub fn root(&self) -> &Value {
        self.files[&self.main_file].as_ref().expect("the first file was read")
    }

    /// Follows `$ref`s to the value that they point to. The error says why one is broken.
    pub fn follow<'a>(&'a self, value: &'a Value) -> Result<&'a Value, InputError> {
        self.follow_within(value, &mut { MAX_REFERENCES })
    }

    /// Follows `$ref`s, and returns null if one is broken.
    pub fn follow_or_null<'a>(&'a self, value: &'a Value) -> &'a Value {
        self.follow(value).unwrap_or(&Value::Null)
    }

    fn follow_within<'a>(&'a self, value: &'a Value, left: &mut usize) -> Result<&'a Value, InputError> {
        let reference = value["$ref"].as_str().and_then(|reference| reference.split_once('#'));
        let Some((file, pointer)) = reference else { return Ok(value) };
        let shown = if file == self.main_file { "" } else { file };
        let broken = |how: &str| InputError::new(format!("`{shown}#{pointer}` {how}"));
        *left = left.checked_sub(1).ok_or_else(|| broken("leads in a circle"))?;
        let root = self.files.get(file).ok_or_else(|| InputError::new(format!("{shown}#{pointer}")))?;
        let mut found = root.as_ref().map_err(InputError::clone)?;
        for step in pointer.split('/').skip(1).map(|step| format!("/{step}")) {
            // An object along the pointer's path may itself be a `$ref`.
            let below = found.pointer(&step).or_else(|| self.follow_within(found, left).ok()?.pointer(&step));
            found = below.ok_or_else(|| broken("is not in the file"))?;
        }
        self.follow_within(found, left)
    }
}
