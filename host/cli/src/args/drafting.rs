//! The arguments of the commands that bring an agent in.

use std::path::PathBuf;

use clap::{ArgGroup, ValueEnum};

#[derive(clap::Args)]
pub struct Drafting {
    /// The folder to write; a target that is already there is added to
    #[arg(long, default_value = ".")]
    pub target: PathBuf,
    /// Leave this value as it is, though it looks personal or secret; may be repeated
    #[arg(long, value_name = "VALUE")]
    pub keep: Vec<String>,
    /// Scrub this value too; may be repeated
    #[arg(long, value_name = "VALUE")]
    pub scrub: Vec<String>,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
    /// The agent, which runs in this folder [default: the target's own]
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<String>,
}

#[derive(clap::Args)]
#[command(after_help = "The task is read from stdin. With none there, the target's own tasks are recorded.")]
pub struct Record {
    #[command(flatten)]
    pub drafting: Drafting,
    /// A later turn of the conversation; may be repeated
    #[arg(long, value_name = "TEXT")]
    pub then: Vec<String>,
}

#[derive(clap::Args)]
#[command(
group(ArgGroup::new("source")),
group(ArgGroup::new("template").multiple(true).conflicts_with_all(["source", "only", "url", "tasks", "keep", "scrub", "command"])),
group(ArgGroup::new("start").args(["lang", "kind", "from_har", "from_openapi"]).multiple(true).required(true))
)]
pub struct Init {
    #[command(flatten)]
    pub drafting: Drafting,
    /// Start from a template in this language
    #[arg(long, value_enum, group = "template")]
    pub lang: Option<Lang>,
    /// What to start [default: target]
    #[arg(long, value_enum, group = "template")]
    pub kind: Option<Template>,
    /// Take services, endpoints and cassettes from recorded traffic
    #[arg(long, value_name = "FILE", group = "source")]
    pub from_har: Option<PathBuf>,
    /// Take a service, endpoints and replies from OpenAPI 2 or 3, in JSON or YAML
    #[arg(long, value_name = "FILE", group = "source")]
    pub from_openapi: Option<PathBuf>,
    /// Take only the calls whose method and URL hold this text; may be repeated
    #[arg(long, value_name = "TEXT")]
    pub only: Vec<String>,
    /// The service's base URL, in place of the document's
    #[arg(long, conflicts_with = "from_har")]
    pub url: Option<String>,
    /// A task for the imported target; may be repeated
    #[arg(long = "task", value_name = "TEXT")]
    pub tasks: Vec<String>,
}

#[derive(clap::Args)]
pub struct Mcp {
    /// The service that its tools belong to
    #[arg(long, default_value = "tools")]
    pub name: String,
    /// The server
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub command: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Lang {
    Rust,
    Typescript,
    Python,
    /// Any program, in real time; the template is in Python
    Native,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Template {
    /// An agent and its manifest
    Target,
    /// Faults: in TOML, or with --lang in Rust or Python
    Pack,
    /// Fixes for Blue to try: in TOML, or with --lang in Rust or Python
    Playbook,
    /// Only the language's SDK, for a project that exists; replaces an older copy
    Sdk,
}
