//! `init` from the templates in `templates/`.

use std::path::Path;

use anyhow::Result;
use bulwark_build::{embedded, vendor};
use bulwark_common::text::slug;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::build_spec::{BuildSpec, Language};
use bulwark_core::target::MANIFEST;
use bulwark_manifest::{SchemaKind, blueprints};
use bulwark_report::command::SuggestedCommands;
use bulwark_report::setup::ScaffoldReport;
use bulwark_report::terminal;

use crate::args::{Init, Lang, Template};
use crate::{describe, disk, drafting, session};

const TEMPLATES: &str = "host/cli/templates";
const IGNORE_FILE: &str = ".gitignore";

#[derive(Default)]
struct Plan {
    /// Each must be new.
    files: Vec<(String, String)>,
    /// Bulwark's own, which are replaced.
    vendored: Vec<(String, String)>,
    builds: String,
    ignored: Vec<String>,
}

pub fn scaffold(args: &Init) -> Result<bool> {
    let (folder, template) = (&args.drafting.target, args.kind.unwrap_or(Template::Target));
    let language = match (template, args.lang) {
        (Template::Target, None) | (Template::Sdk, None | Some(Lang::Native)) => {
            return Err(InputError::new("this needs a `--lang`")
                .hint("rust, typescript or python; a target may also be native, which has no SDK")
                .into());
        }
        (Template::Pack | Template::Playbook, Some(Lang::Typescript | Lang::Native)) => {
            return Err(InputError::new("faults and fixes are written in TOML, Rust or Python")
                .hint("leave out `--lang` for TOML")
                .into());
        }
        (_, Some(Lang::Rust)) => Some(Language::Rust),
        (_, Some(Lang::Typescript)) => Some(Language::TypeScript),
        (_, Some(Lang::Python)) => Some(Language::Python),
        (_, Some(Lang::Native) | None) => None,
    };
    let (files, _lock) = drafting::open(&args.drafting)?;
    let has_manifest = folder.join(MANIFEST).symlink_metadata().is_ok();
    let mut plan = Plan { vendored: language.map(vendor::sdk_files).unwrap_or_default(), ..Plan::default() };
    match template {
        Template::Target => plan.add_target(language),
        Template::Pack | Template::Playbook => {
            // Something to try it on.
            if !has_manifest {
                plan.add_target(None);
            }
            plan.add_layers(template, language);
        }
        Template::Sdk => plan.ignored.extend(
            language.into_iter().flat_map(generated).chain(["/build/*.wasm".into(), "/.bulwark/".into()]),
        ),
    }
    for (document, name) in [(SchemaKind::Manifest, "manifest"), (SchemaKind::Pack, "pack")] {
        plan.vendored
            .push((format!("{}/{name}.schema.json", vendor::FOLDER), describe::schema_text(document)?));
    }
    if let Some((file, _)) = plan.files.iter().find(|(file, _)| folder.join(file).symlink_metadata().is_ok())
    {
        let error = InputError::new(format!("{} exists, so nothing was written", files.display(file)));
        return Err(error.hint(match template {
Template::Target => "name a new folder with `--target`; for an agent that exists, use `bulwark record`, or `--kind sdk`",
_ => "rename it, or name another folder with `--target`",
}).into());
    }
    let name = slug(&folder.canonicalize()?.file_name().unwrap_or_default().to_string_lossy());
    let name = Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("agent");
    plan.files.iter_mut().for_each(|(_, text)| *text = text.replace("{{name}}", name));
    if has_manifest && !plan.builds.is_empty() {
        let is_ours = |blueprint: &&BuildSpec| plan.ignored.contains(&format!("/{}", blueprint.component));
        if let Some(taken) = blueprints(&files)?.iter().find(is_ours) {
            let error = taken
                .origin
                .key("component")
                .error(format!("this builds {} already, so nothing was written", taken.component));
            return Err(error.hint("give that component another name").into());
        }
        let manifest = files.read_source(MANIFEST)?.text.clone();
        if (manifest.clone() + &plan.builds).parse::<toml::Table>().is_err() {
            return Err(InputError::new(format!(
                "{MANIFEST} writes its `builds` inline, so nothing was written"
            ))
            .hint("write them as [[builds]] tables")
            .into());
        }
        plan.files.push((MANIFEST.into(), manifest));
    }

    let commands =
        SuggestedCommands { target: folder.to_string_lossy().into(), ..SuggestedCommands::default() };
    let mut next: Vec<_> = (!plan.builds.is_empty()).then(|| commands.build()).into_iter().collect();
    next.extend((template != Template::Sdk).then(|| {
        commands.first_chaos(!has_manifest && (template != Template::Target || language.is_none()))
    }));
    next.extend(language.filter(|_| template == Template::Sdk).map(installation));
    let written = plan.write(folder, language)?.iter().map(|file| files.display(file)).collect();
    let scaffolded = ScaffoldReport { schema: SCHEMA, written, next };
    session::print(args.drafting.json, &scaffolded, terminal::scaffolded).map(|()| true)
}

/// What installing the SDK and the project's packages leaves behind.
fn generated(language: Language) -> Vec<String> {
    match language {
        Language::Rust => Vec::new(),
        Language::TypeScript => vec!["node_modules/".into(), format!("/{}/typescript/dist/", vendor::FOLDER)],
        Language::Python => vec!["__pycache__/".into(), ".venv/".into()],
    }
}

fn installation(language: Language) -> String {
    let command = match language {
        Language::Rust => "cargo add --path",
        Language::TypeScript => "npm install",
        Language::Python => "pip install",
    };
    format!("{command} ./{}/{}", vendor::FOLDER, language.name())
}

impl Plan {
    /// Returns the entry to build, if the template has one. A crate gets the folder `name`.
    fn copy(&mut self, template: &str, name: &str, language: Option<Language>) -> Option<String> {
        let is_rust = language == Some(Language::Rust);
        for (file, text) in embedded::files_under(&format!("{TEMPLATES}/{template}")) {
            let text = if file == "Cargo.toml" { vendor::standalone_crate(text) } else { text.into() };
            self.files.push((if is_rust { format!("{name}/{file}") } else { file.into() }, text));
        }
        self.ignored.extend(generated(language?));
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
        if let Some(entry) =
            self.copy(&format!("{}-{name}", language.map_or("toml", Language::name)), name, language)
        {
            self.add_build(&format!("{folder}/{name}.wasm"), &entry);
        }
    }

    /// Returns what a user should look at.
    fn write(mut self, folder: &Path, language: Option<Language>) -> Result<Vec<String>> {
        if folder.join(vendor::FOLDER).is_symlink() {
            return Err(
                InputError::new(format!("{} is a link, so nothing was written", vendor::FOLDER)).into()
            );
        }
        // An older SDK may have files that this one lacks.
        if let Some(language) = language {
            let _ = std::fs::remove_dir_all(folder.join(vendor::FOLDER).join(language.name()));
        }
        self.vendored.iter().try_for_each(|(file, text)| disk::write(&folder.join(file), text.as_bytes()))?;
        // Last, so that it never names what is missing.
        self.files.sort_by_key(|(file, _)| file == MANIFEST);
        for (file, text) in &self.files {
            let builds = if file == MANIFEST { self.builds.as_str() } else { "" };
            disk::write(&folder.join(file), (text.clone() + builds).as_bytes())?;
        }
        ignore(&folder.join(IGNORE_FILE), &self.ignored)?;
        Ok(self.files.into_iter().map(|(file, _)| file).chain([format!("{}/", vendor::FOLDER)]).collect())
    }
}

fn ignore(file: &Path, patterns: &[String]) -> Result<(), InputError> {
    let mut bytes = if file.exists() {
        disk::read(file, bulwark_common::limits::MAX_TEXT_FILE_BYTES)?
    } else {
        Vec::new()
    };
    let known = String::from_utf8_lossy(&bytes).into_owned();
    let missing: String = patterns
        .iter()
        .filter(|new| known.lines().all(|line| line != *new))
        .map(|new| format!("{new}\n"))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    bytes.extend(bytes.last().filter(|last| **last != b'\n').map(|_| b'\n'));
    disk::write(file, &[bytes, missing.into()].concat())
}
