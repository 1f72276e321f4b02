//! `schema` and `completions`: what Bulwark tells editors and shells about itself.

use anyhow::Result;
use bulwark_manifest::{SchemaKind, json_schema};
use bulwark_report::terminal;
use bulwark_store::run_files;
use clap::CommandFactory;

use crate::args::{self, Args};
use crate::session;

pub fn schema_text(document: SchemaKind) -> Result<String> {
    run_files::json(&json_schema(document, &session::simulator()?.spec_schema()?))
}

pub fn schema(args: &args::Schema) -> Result<bool> {
    terminal::print(&schema_text(match args.of {
        args::Document::Manifest => SchemaKind::Manifest,
        args::Document::Pack => SchemaKind::Pack,
    })?);
    Ok(true)
}

pub fn completions(args: &args::Completions) -> Result<bool> {
    let whole = Args::command();
    // The generators would offer the hidden ones too.
    let shown = whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = clap::Command::new("bulwark").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "bulwark", &mut script);
    terminal::print(&String::from_utf8(script)?);
    Ok(true)
}
