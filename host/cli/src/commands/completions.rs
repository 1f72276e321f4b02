//! `bulwark completions`.

use anyhow::Result;
use bulwark_report::terminal;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell to print the script for
    shell: clap_complete::Shell,
}

pub fn run(args: Completions, whole: &clap::Command) -> Result<()> {
    // The generators would offer the hidden ones too.
    let shown = whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = clap::Command::new("bulwark").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "bulwark", &mut script);
    terminal::print(&String::from_utf8(script)?);
    Ok(())
}
