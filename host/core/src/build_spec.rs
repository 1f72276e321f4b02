//! How one of a target's components is made from its source: a `[[builds]]` table.

use std::collections::BTreeMap;
use std::path::Path;

use bulwark_common::source::Origin;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

pub struct BuildSpec {
    /// The file to write, in the target's folder.
    pub component: String,
    /// The kind of component. `None` if the manifest neither gives a kind nor uses the component.
    pub kind: Option<Kind>,
    pub method: BuildMethod,
    pub origin: Origin,
}

/// Which of the contract's worlds a component is for.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Agent,
    Backend,
    Layers,
}

/// How a component is built. Paths start at the target's folder, and may lead outside it.
#[derive(Serialize)]
#[serde(untagged)]
pub enum BuildMethod {
    Sdk { language: Language, from: String },
    Command { command: Vec<String>, env: BTreeMap<String, String>, sources: Vec<String> },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Language {
    Rust,
    TypeScript,
    Python,
}

impl Kind {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl Language {
    pub const ALL: [Self; 3] = [Self::Rust, Self::TypeScript, Self::Python];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn from_entry_file(file: &str) -> Option<Self> {
        let path = Path::new(file);
        match path.extension()?.to_str()? {
            "ts" | "mts" | "js" | "mjs" => Some(Self::TypeScript),
            "py" => Some(Self::Python),
            _ => path.ends_with("Cargo.toml").then_some(Self::Rust),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_language_is_known_by_its_entry_file() {
        let names = ["a/Cargo.toml", "a.mts", "a.py", "a.toml"]
            .map(|file| Language::from_entry_file(file).map(Language::name));
        assert_eq!(names, [Some("rust"), Some("typescript"), Some("python"), None]);
    }
}
