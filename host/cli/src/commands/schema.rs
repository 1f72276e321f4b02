//! `bulwark schema`.

use anyhow::Result;
use bulwark_manifest::SchemaKind;
use bulwark_report::terminal;
use bulwark_session::schema_text;
use clap::ValueEnum;

#[derive(clap::Args)]
pub struct Schema {
    /// The kind of file
    #[arg(value_enum, default_value_t = Document::Manifest)]
    of: Document,
}

#[derive(Clone, Copy, ValueEnum)]
enum Document {
    /// bulwark.toml
    Manifest,
    /// A TOML file of faults or candidate fixes
    Pack,
}

pub fn run(args: Schema) -> Result<()> {
    terminal::print(&schema_text(match args.of {
        Document::Manifest => SchemaKind::Manifest,
        Document::Pack => SchemaKind::Pack,
    })?);
    Ok(())
}
