//! The arguments of the commands that set a target or a machine up.

use std::path::PathBuf;

use clap::ValueEnum;

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Compiler {
    /// Winch for a large component and few trials, and otherwise Cranelift
    #[default]
    Auto,
    /// Compiles slowly, for the fastest trials
    Cranelift,
    /// Compiles quickly, on x86-64
    Winch,
}

// What to do about a component that is older than its source. By default it is refused.
#[derive(clap::Args, Clone, Copy, Default)]
pub struct Freshness {
    /// First build what is stale, as `bulwark build` does
    #[arg(long)]
    pub build: bool,
    /// Use a stale component as it is
    #[arg(long, conflicts_with = "build")]
    pub as_built: bool,
}

#[derive(clap::Args)]
#[command(after_help = "A build runs the target's own code and its dependencies', outside any sandbox.")]
pub struct Build {
    /// A folder with a bulwark.toml
    #[arg(long, default_value = ".")]
    pub target: PathBuf,
    /// Build what is up to date too
    #[arg(long)]
    pub force: bool,
    // For a model's patch, which is built in a process of its own.
    #[arg(long, hide = true)]
    pub agent_only: bool,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "The exit code is 1 if the target lacks something that it needs.")]
pub struct Doctor {
    /// A folder with a bulwark.toml; with none here, only the machine is examined
    #[arg(long, default_value = ".")]
    pub target: PathBuf,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct Schema {
    #[arg(value_enum, default_value_t = Document::Manifest)]
    pub of: Document,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Document {
    /// bulwark.toml
    Manifest,
    /// A file of fault specs or candidates
    Pack,
}

#[derive(clap::Args)]
pub struct Completions {
    pub shell: clap_complete::Shell,
}
