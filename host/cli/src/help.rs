//! The top-level help, which groups the commands by job, and hints for mistakes in the arguments.

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Command, Error};

/// Every command that is not hidden, under the job that it does. The main ones come first.
pub const GROUPS: [(&str, &[&str]); 7] = [
    ("Find failures and fix them", &["record", "chaos", "fix", "shield"]),
    ("Look into results", &["serve", "replay", "diff", "runs"]),
    ("Keep the fixes", &["check", "gate", "replay-failures", "watch"]),
    ("Search further", &["explore", "audit", "generate", "leaderboard"]),
    ("Set up a target", &["init", "build", "doctor", "faults", "rules", "pack", "mcp"]),
    ("CI, traces and costs", &["merge", "comment", "provenance", "readback", "costs"]),
    ("Bulwark itself", &["schema", "completions", "self-chaos"]),
];

const CLOSING: &str = "\
Start with: echo 'YOUR TASK' | bulwark record -- python3 agent.py
See `bulwark COMMAND --help` for a command's options.

Exit codes:
  0  The run passed, or the fixes are proven
  1  A trial failed, or the run did not show that the agent is sound
  2  The command or its input is wrong
  3  Bulwark itself failed";

/// Returns the commands of one group.
pub fn commands_in<'a>(whole: &'a Command, names: &'a [&str]) -> impl Iterator<Item = &'a Command> {
    names.iter().filter_map(|name| whole.find_subcommand(name))
}

/// Replaces the flat list of commands in the help with the groups, for which clap has no setting.
pub fn with_groups(whole: Command) -> Command {
    let (heading, literal) = (*whole.get_styles().get_header(), *whole.get_styles().get_literal());
    let width = GROUPS.iter().flat_map(|(_, names)| *names).map(|name| name.len()).max().unwrap_or_default();
    let mut list = String::new();
    for (title, names) in GROUPS {
        list += &format!("{heading}{title}:{heading:#}\n");
        for command in commands_in(&whole, names) {
            let (name, about) = (command.get_name(), command.get_about().cloned().unwrap_or_default());
            list += &format!("  {literal}{name:width$}{literal:#}  {about}\n");
        }
        list += "\n";
    }
    let options = format!("{heading}Options:{heading:#}\n{{options}}");
    whole.help_template(format!("{{about}}\n\n{{usage-heading}} {{usage}}\n\n{list}{options}\n\n{CLOSING}\n"))
}

/// Adds a tip to the error for an agent's command that was given with no `--` before it.
pub fn with_tip(mut error: Error, subcommand: Option<&str>) -> Error {
    let unexpected = error.get(ContextKind::InvalidArg).map(ToString::to_string);
    let word = unexpected.filter(|word| error.kind() == ErrorKind::UnknownArgument && !word.starts_with('-'));
    if let (Some(word), Some(name @ ("record" | "shield" | "mcp"))) = (word, subcommand) {
        let tip = format!("put `--` before the command to run, as in: bulwark {name} -- {word} …");
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}
