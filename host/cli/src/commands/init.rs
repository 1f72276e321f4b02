//! `bulwark init`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_core::build_spec::Language;
use bulwark_report::terminal;
use bulwark_session::new_target::{ImportSource, Template, import, scaffold};
use bulwark_session::print;
use clap::{ArgGroup, ValueEnum};

use crate::flags::DraftFlags;

#[derive(clap::Args)]
#[command(
group(ArgGroup::new("source")),
group(ArgGroup::new("template").multiple(true).conflicts_with_all(["source", "only", "url", "tasks", "keep", "scrub", "command"])),
group(ArgGroup::new("start").args(["lang", "kind", "from_har", "from_openapi"]).multiple(true).required(true))
)]
pub struct Init {
    #[command(flatten)]
    drafting: DraftFlags,
    /// The template's language
    #[arg(long, value_enum, group = "template")]
    lang: Option<Lang>,
    /// What to create [default: target]
    ///
    /// Inside a target, a pack or a playbook is added to that target. Elsewhere it comes with a native agent
    /// to try it on.
    #[arg(long, value_enum, group = "template")]
    kind: Option<Kind>,
    /// Write a target from the traffic in a HAR file
    #[arg(long, value_name = "FILE", group = "source")]
    from_har: Option<PathBuf>,
    /// Write a target from an OpenAPI document
    ///
    /// The document may be OpenAPI 2 or 3, in JSON or YAML.
    #[arg(long, value_name = "FILE", group = "source")]
    from_openapi: Option<PathBuf>,
    /// Import only calls whose method and URL contain this text; repeatable
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Override the OpenAPI document's base URL
    #[arg(long, conflicts_with = "from_har")]
    url: Option<String>,
    /// A task for the imported target; repeatable
    #[arg(long = "task", value_name = "TEXT")]
    tasks: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Lang {
    Rust,
    Typescript,
    Python,
    /// An ordinary program, not a WebAssembly component; the template is in Python
    Native,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// An agent and its manifest
    Target,
    /// Faults: in TOML, or with --lang in Rust or Python
    Pack,
    /// Fixes for `bulwark fix` to try: in TOML, or with --lang in Rust or Python
    Playbook,
    /// Only the language's SDK, for an existing project; replaces an older copy
    Sdk,
}

fn choose_template(kind: Option<Kind>, lang: Option<Lang>) -> Result<(Template, Option<Language>)> {
    let template = match (kind.unwrap_or(Kind::Target), lang) {
        (Kind::Target, None) | (Kind::Sdk, None | Some(Lang::Native)) => {
            let hint = "rust, typescript or python; a target may also be native, which has no SDK";
            bail!(InputError::new("this needs a `--lang`").hint(hint))
        }
        (Kind::Pack | Kind::Playbook, Some(Lang::Typescript | Lang::Native)) => {
            let error = InputError::new("faults and fixes are written in TOML, Rust or Python");
            bail!(error.hint("leave out `--lang` for TOML"))
        }
        (Kind::Target, _) => Template::Target,
        (Kind::Pack, _) => Template::Pack,
        (Kind::Playbook, _) => Template::Playbook,
        (Kind::Sdk, _) => Template::Sdk,
    };
    let language = match lang {
        Some(Lang::Rust) => Some(Language::Rust),
        Some(Lang::Typescript) => Some(Language::TypeScript),
        Some(Lang::Python) => Some(Language::Python),
        Some(Lang::Native) | None => None,
    };
    Ok((template, language))
}

pub fn run(args: Init) -> Result<()> {
    let (json, options) = (args.drafting.json, args.drafting.options());
    let source = match (&args.from_har, &args.from_openapi) {
        (Some(file), _) => ImportSource::Har(file),
        (_, Some(file)) => ImportSource::OpenApi(file, args.url.as_deref()),
        _ => {
            let (template, language) = choose_template(args.kind, args.lang)?;
            return print(json, &scaffold(&options.folder, template, language)?, terminal::scaffolded);
        }
    };
    print(json, &import(&options, source, &args.only, &args.tasks)?, terminal::imported)
}
