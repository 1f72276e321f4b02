//! Starts a target, a pack or a playbook from the templates that are built in.

use std::path::Path;

use anyhow::{Result, bail};
use bulwark_build::{embedded, vendor};
use bulwark_common::files::Files;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_common::text::slug;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::build_spec::{BuildSpec, Language};
use bulwark_core::target::MANIFEST;
use bulwark_manifest::{SchemaKind, build_specs};
use bulwark_report::setup::ScaffoldReport;

use super::draft::lock_folder;
use crate::{disk, machine, targets};

const TEMPLATES: &str = "host/cli/templates";

#[derive(Clone, Copy, PartialEq)]
pub enum Template {
    Target,
    Pack,
    Playbook,
    Sdk,
}

/// What is to be written. It is all checked first, so that a refusal leaves the folder as it was.
#[derive(Default)]
struct Scaffold {
    /// The user's files, which must not exist yet.
    files: Vec<(String, String)>,
    /// Bulwark's own files, which are replaced.
    vendored: Vec<(String, String)>,
    /// The `[[builds]]` tables to append to the manifest.
    builds: String,
    ignored: Vec<String>,
}

/// Writes a template into `folder`. With no language, a target is native and a pack is in TOML.
pub fn scaffold(folder: &Path, template: Template, language: Option<Language>) -> Result<ScaffoldReport> {
    let (files, _lock) = lock_folder(folder)?;
    let exists = |file: &str| folder.join(file).symlink_metadata().is_ok();
    let has_manifest = exists(MANIFEST);
    let vendored = language.map(vendor::sdk_files).unwrap_or_default();
    let mut scaffold = Scaffold { vendored, ..Scaffold::default() };
    match template {
        Template::Target => scaffold.add_target(language),
        Template::Pack | Template::Playbook => {
            // A target to try it on.
            if !has_manifest {
                scaffold.add_target(None);
            }
            scaffold.add_layers(template, language);
        }
        Template::Sdk => {
            scaffold.ignored = language.map(generated_folders).unwrap_or_default();
            scaffold.ignored.extend(["/build/*.wasm".into(), "/.bulwark/".into()]);
        }
    }
    for (kind, name) in [(SchemaKind::Manifest, "manifest"), (SchemaKind::Pack, "pack")] {
        let file = format!("{}/{name}.schema.json", vendor::FOLDER);
        scaffold.vendored.push((file, machine::schema_text(kind)?));
    }
    if let Some((file, _)) = scaffold.files.iter().find(|(file, _)| exists(file)) {
        let hint = if template == Template::Target {
            "name a new folder with `--target`; for an agent that exists, use `bulwark record`, or `--kind sdk`"
        } else {
            "rename it, or name another folder with `--target`"
        };
        bail!(InputError::new(format!("{} exists, so nothing was written", files.display(file))).hint(hint));
    }
    let name = slug(&folder.canonicalize()?.file_name().unwrap_or_default().to_string_lossy());
    let name = Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("agent");
    scaffold.files.iter_mut().for_each(|(_, text)| *text = text.replace("{{name}}", name));

    let (commands, mut next) = (targets::suggested_commands(folder), Vec::new());
    if !scaffold.builds.is_empty() {
        if has_manifest {
            scaffold.add_existing_manifest(&files)?;
        }
        next.push(commands.build());
    }
    if template == Template::Sdk {
        next.extend(language.map(install_command));
    } else {
        let is_native = !has_manifest && (template != Template::Target || language.is_none());
        next.push(commands.first_chaos(is_native));
    }
    let written = scaffold.write(folder, language)?.iter().map(|file| files.display(file)).collect();
    Ok(ScaffoldReport { schema: SCHEMA, written, next })
}

/// Lists what installing the SDK and the project's packages leaves behind.
fn generated_folders(language: Language) -> Vec<String> {
    match language {
        Language::Rust => Vec::new(),
        Language::TypeScript => vec!["node_modules/".into(), format!("/{}/typescript/dist/", vendor::FOLDER)],
        Language::Python => vec!["__pycache__/".into(), ".venv/".into()],
    }
}

fn install_command(language: Language) -> String {
    let command = match language {
        Language::Rust => "cargo add --path",
        Language::TypeScript => "npm install",
        Language::Python => "pip install",
    };
    format!("{command} ./{}/{}", vendor::FOLDER, language.name())
}

impl Scaffold {
    /// Adds a template's files, and returns the entry to build, if it has one. A crate gets the folder `name`.
    fn copy(&mut self, template: &str, name: &str, language: Option<Language>) -> Option<String> {
        let is_rust = language == Some(Language::Rust);
        for (file, text) in embedded::files_under(&format!("{TEMPLATES}/{template}")) {
            let text = if file == "Cargo.toml" { vendor::standalone_crate(text) } else { text.into() };
            self.files.push((if is_rust { format!("{name}/{file}") } else { file.into() }, text));
        }
        self.ignored.extend(generated_folders(language?));
        Some(match language? {
            Language::Rust => {
                self.ignored.push(format!("/{name}/target/"));
                format!("{name}/Cargo.toml")
            }
            Language::TypeScript => format!("{name}.ts"),
            Language::Python => format!("{name}.py"),
        })
    }

    fn add_build(&mut self, component: &str, entry: &str) {
        self.builds += &format!("\n[[builds]]\ncomponent = \"{component}\"\nfrom = \"{entry}\"\n");
        self.ignored.push(format!("/{component}"));
    }

    fn add_target(&mut self, language: Option<Language>) {
        const COMPONENT: &str = "build/agent.wasm";
        let agent = match self.copy(language.map_or("native", Language::name), "agent", language) {
            Some(entry) => {
                self.add_build(COMPONENT, &entry);
                format!("component = \"{COMPONENT}\"")
            }
            None => "command = [\"python3\", \"agent.py\"]".into(),
        };
        let manifest = embedded::file(&format!("{TEMPLATES}/{MANIFEST}.in")).replace("{{agent}}", &agent);
        self.files.push((MANIFEST.into(), manifest));
        self.ignored.push("/.bulwark/".into());
    }

    fn add_layers(&mut self, template: Template, language: Option<Language>) {
        let (name, folder) =
            if template == Template::Pack { ("pack", "faults") } else { ("playbook", "playbooks") };
        let template = format!("{}-{name}", language.map_or("toml", Language::name));
        if let Some(entry) = self.copy(&template, name, language) {
            self.add_build(&format!("{folder}/{name}.wasm"), &entry);
        }
    }

    /// Adds the target's own manifest to the files, if it can take the new builds.
    fn add_existing_manifest(&mut self, files: &Files) -> Result<()> {
        let is_ours = |spec: &&BuildSpec| self.ignored.contains(&format!("/{}", spec.component));
        if let Some(taken) = build_specs(files)?.iter().find(is_ours) {
            let message = format!("this builds {} already, so nothing was written", taken.component);
            bail!(taken.origin.key("component").error(message).hint("give that component another name"));
        }
        let manifest = files.read_source(MANIFEST)?.text.clone();
        if (manifest.clone() + &self.builds).parse::<toml::Table>().is_err() {
            let message = format!("{MANIFEST} writes its `builds` inline, so nothing was written");
            bail!(InputError::new(message).hint("write them as [[builds]] tables"));
        }
        self.files.push((MANIFEST.into(), manifest));
        Ok(())
    }

    /// Writes everything, and returns the paths that a user should look at.
    fn write(mut self, folder: &Path, language: Option<Language>) -> Result<Vec<String>> {
        if folder.join(vendor::FOLDER).is_symlink() {
            bail!(
                InputError::new(format!("{} is a link, so nothing was written", vendor::FOLDER))
                    .hint("remove the link, and run this again")
            );
        }
        // An older SDK may have files that this one lacks.
        if let Some(language) = language {
            let _ = std::fs::remove_dir_all(folder.join(vendor::FOLDER).join(language.name()));
        }
        self.vendored.iter().try_for_each(|(file, text)| disk::write(&folder.join(file), text))?;
        // The manifest goes last, so that it never names what is missing.
        self.files.sort_by_key(|(file, _)| file == MANIFEST);
        for (file, text) in &self.files {
            let builds = if file == MANIFEST { self.builds.as_str() } else { "" };
            disk::write(&folder.join(file), text.clone() + builds)?;
        }
        add_to_gitignore(&folder.join(".gitignore"), &self.ignored)?;
        Ok(self.files.into_iter().map(|(file, _)| file).chain([format!("{}/", vendor::FOLDER)]).collect())
    }
}

fn add_to_gitignore(file: &Path, patterns: &[String]) -> Result<(), InputError> {
    let mut bytes = if file.exists() { disk::read(file, MAX_TEXT_FILE_BYTES)? } else { Vec::new() };
    let known = String::from_utf8_lossy(&bytes).into_owned();
    let missing = patterns.iter().filter(|new| known.lines().all(|line| line != *new));
    let missing: String = missing.map(|new| format!("{new}\n")).collect();
    if missing.is_empty() {
        return Ok(());
    }
    if !bytes.is_empty() && !bytes.ends_with(b"\n") {
        bytes.push(b'\n');
    }
    disk::write(file, [bytes, missing.into()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gitignore_gains_only_the_lines_that_it_lacks() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join(".gitignore");
        std::fs::write(&file, "/build/").unwrap();
        add_to_gitignore(&file, &["/build/".into(), ".venv/".into()]).unwrap();
        assert_eq!(std::fs::read_to_string(file).unwrap(), "/build/\n.venv/\n");
    }
}
