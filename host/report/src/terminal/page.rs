//! Renders a [`Page`] for the terminal.

use bulwark_common::text::{excerpt, one_line};
use console::style;

use super::parts::heading;
use super::table::table;
use crate::page::{Block, LINE_CHARS, Page};

fn line(text: &str) -> String {
    excerpt(text, LINE_CHARS)
}

fn block(block: &Block) -> String {
    match block {
        Block::Heading(title) => format!("  {}\n", style(title).bold()),
        Block::Text(text) => format!("  {}\n", line(text)),
        Block::List(items) => items.iter().map(|item| format!("  - {}\n", line(item))).collect(),
        Block::Table(header, rows) => {
            table(header, &Vec::from_iter(rows.iter().map(|row| row.iter().map(|cell| line(cell)).collect())))
        }
        Block::Commands(commands) => {
            commands.iter().map(|command| format!("    {}\n", style(command).cyan())).collect()
        }
        Block::Quote(text) => {
            text.lines().map(|quoted| format!("    {} {}\n", style("│").dim(), one_line(quoted))).collect()
        }
    }
}

impl Page {
    pub fn terminal(&self) -> String {
        self.blocks.iter().fold(heading(&line(&self.title)), |out, next| out + "\n" + &block(next))
    }
}
