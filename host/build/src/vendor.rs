//! Makes a copy of an SDK for a project to keep, since the SDKs are on no registry.

use bulwark_core::build_spec::Language;
use serde_json::Value as Json;
use toml::{Table, Value};

use crate::embedded::{file, files_under};

pub const FOLDER: &str = ".bulwark-sdk";

/// The starts of the paths that are left out. Only `bulwark build` needs them, and that has its own copy.
const BUILDER_FILES: [&str; 5] =
    ["src/builder/", "src/guest/", "package-lock", "bulwark/_builder", "toolchain.txt"];

/// Returns the files of a language's SDK, each as its path in the project and its text.
pub fn sdk_files(language: Language) -> Vec<(String, String)> {
    let name = language.name();
    let is_kept = |(path, _): &(&str, _)| !BUILDER_FILES.iter().any(|start| path.starts_with(start));
    let copy = |(path, text): (&str, &str)| {
        let text = match (language, path) {
            (Language::Rust, "Cargo.toml") => standalone_crate(text),
            (Language::Rust, _) => text.replace("\"../../wit", "\"../wit"),
            (Language::TypeScript, "package.json") => self_building_package(text),
            _ => text.into(),
        };
        (format!("{FOLDER}/{name}/{path}"), text)
    };
    let mut files: Vec<_> = files_under(&format!("sdk/{name}")).filter(is_kept).map(copy).collect();
    if language == Language::Rust {
        files.extend(files_under("wit").map(|(path, text)| (format!("{FOLDER}/wit/{path}"), text.into())));
    }
    files
}

/// Rewrites the `Cargo.toml` of a crate in Bulwark's workspace, for use in a top-level folder of a project.
pub fn standalone_crate(manifest: &str) -> String {
    let parse = |text: &str| text.parse::<Table>().expect("cargo has read it");
    let (mut manifest, mut workspace) = (parse(manifest), parse(file("Cargo.toml"))["workspace"].clone());
    workspace["dependencies"]["bulwark-sdk"]["path"] = format!("../{FOLDER}/rust").into();
    let mut text = String::new();
    for section in ["package", "dependencies"] {
        let Some(Value::Table(fields)) = manifest.remove(section) else { continue };
        text += &format!("[{section}]\n");
        for (key, value) in &fields {
            let value =
                if value.get("workspace").is_some() { &workspace[section][key.as_str()] } else { value };
            text += &format!("{key} = {value}\n");
        }
        text += "\n";
    }
    text + "# Not a member of any workspace above it.\n[workspace]\n"
}

/// Rewrites the SDK's `package.json` so that `npm install` compiles the SDK, with only TypeScript.
fn self_building_package(text: &str) -> String {
    let mut package: Json = serde_json::from_str(text).expect("npm has read it");
    package["scripts"] = serde_json::json!({"prepare": "tsc"});
    let tools = package["devDependencies"].as_object_mut().expect("it has a compiler");
    tools.retain(|name, _| name == "typescript" || name == "@types/node");
    format!("{package:#}\n")
}
