//! Renders `docs/reference/commands.md` from the help texts, so that the two cannot differ.

use std::collections::BTreeMap;

use clap::{Arg, Command};

use crate::help::{GROUPS, commands_in};

/// An option that this many commands share is listed once, and not under each of them.
const SHARED_FROM: usize = 3;

const OPENING: &str = "\
# Commands

<!-- This page is generated from the help texts in host/cli. Do not edit it. -->

This page lists every command and option. `bulwark COMMAND --help` says more about each.
[Output](output.md) has the exit codes and the fields of `--json`.
";

/// Formats an argument as an item of a list.
fn item(arg: &Arg) -> String {
    let takes_value = arg.get_action().takes_values();
    let named = arg.get_value_names().and_then(<[_]>::first).map(ToString::to_string);
    let value = named.unwrap_or(arg.get_id().as_str().to_uppercase());
    let usage = match arg.get_long() {
        Some(long) if takes_value => format!("--{long} {value}"),
        Some(long) => format!("--{long}"),
        None if arg.is_last_set() => format!("-- {value}"),
        None => value,
    };
    let mut says = Vec::from_iter(arg.get_help().map(ToString::to_string));
    let choices =
        Vec::from_iter(arg.get_possible_values().iter().map(|choice| format!("`{}`", choice.get_name())));
    says.extend((takes_value && !choices.is_empty()).then(|| format!("({})", choices.join(", "))));
    let default = arg.get_default_values().first().filter(|_| takes_value);
    says.extend(default.map(|default| format!("[default: `{}`]", default.display())));
    says.extend(arg.get_visible_aliases().iter().flatten().map(|alias| format!("[alias: `--{alias}`]")));
    format!("- `{usage}`: {}\n", says.join(" "))
}

fn items(command: &Command) -> impl Iterator<Item = String> {
    command.get_arguments().filter(|arg| !arg.is_hide_set()).map(item)
}

/// Lists a command and those below it, each with its whole name.
fn with_subcommands(command: &Command) -> Vec<(String, &Command)> {
    let name = command.get_name();
    let below = command.get_subcommands().map(|below| (format!("{name} {}", below.get_name()), below));
    [(name.to_owned(), command)].into_iter().chain(below).collect()
}

pub fn render(whole: &Command) -> String {
    let groups = GROUPS
        .map(|(title, names)| (title, Vec::from_iter(commands_in(whole, names).flat_map(with_subcommands))));
    let mut users = BTreeMap::<String, Vec<&str>>::new();
    for (name, command) in groups.iter().flat_map(|(_, commands)| commands) {
        items(command).for_each(|item| users.entry(item).or_default().push(name));
    }
    let is_shared = |item: &String| users[item].len() >= SHARED_FROM;
    let mut page = OPENING.to_owned();
    for (title, commands) in &groups {
        page += &format!("\n## {title}\n");
        for (name, command) in commands {
            let (shared, own): (Vec<_>, Vec<_>) = items(command).partition(is_shared);
            let more = if shared.is_empty() { "" } else { " Takes [shared options](#shared-options)." };
            let about = command.get_about().cloned().unwrap_or_default();
            page += &format!("\n### `{name}`\n\n{about}.{more}\n");
            page.extend((!own.is_empty()).then(|| format!("\n{}", own.concat())));
        }
    }
    let mut by_users = BTreeMap::<_, String>::new();
    for (item, names) in users.iter().filter(|(item, _)| is_shared(item)) {
        *by_users.entry((std::cmp::Reverse(names.len()), names)).or_default() += item;
    }
    page += "\n## Shared options\n";
    page.extend(
        by_users.iter().map(|((_, names), items)| format!("\nFor `{}`:\n\n{items}", names.join("`, `"))),
    );
    page
}
