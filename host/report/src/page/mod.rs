//! Reports that are built once from blocks, and rendered for the terminal or as Markdown.

mod audit;
mod check;
mod costs;
mod gate;
mod models;
mod provenance;
mod rollout;
mod runs;
mod watch;

pub use self::audit::{audit, audit_findings, audit_status};
pub use self::check::{baseline, check};
pub use self::costs::costs;
pub use self::gate::gate;
pub use self::models::{compilation, generation, leaderboard, self_chaos};
pub(crate) use self::provenance::provenance_blocks;
pub use self::provenance::{provenance, readback};
pub use self::rollout::rollout;
pub use self::runs::runs;
pub use self::watch::{cases, detector, incident};

/// The most characters shown of one line or cell, since rules and errors may be of any length.
pub(crate) const LINE_CHARS: usize = 600;
const ITEMS_LISTED: usize = 20;

pub struct Page {
    pub(crate) title: String,
    pub(crate) blocks: Vec<Block>,
}

/// One part of a page. Every string is plain text, in which `quoted names` may be shown as code.
pub(crate) enum Block {
    Heading(&'static str),
    Text(String),
    List(Vec<String>),
    Table(&'static [&'static str], Vec<Vec<String>>),
    Commands(Vec<String>),
    /// Text that Bulwark did not write, such as a prompt or a tool's result.
    Quote(String),
}

impl Block {
    /// Builds a list of the first few items, with a last line that counts the rest.
    fn list(items: impl IntoIterator<Item = String>) -> Self {
        let mut items: Vec<_> = items.into_iter().collect();
        let more = items.len().saturating_sub(ITEMS_LISTED);
        items.truncate(ITEMS_LISTED);
        items.extend((more > 0).then(|| format!("And {more} more, which the JSON lists.")));
        Self::List(items)
    }

    pub(crate) fn is_empty(&self) -> bool {
        match self {
            Self::List(items) | Self::Commands(items) => items.is_empty(),
            Self::Table(_, rows) => rows.is_empty(),
            Self::Heading(_) | Self::Text(_) | Self::Quote(_) => false,
        }
    }
}

impl Page {
    fn new(title: String) -> Self {
        Self { title, blocks: Vec::new() }
    }

    /// Adds a section, skipping empty blocks. If no block is left, the heading is skipped too.
    fn add(&mut self, heading: Option<&'static str>, blocks: impl IntoIterator<Item = Block>) {
        let blocks: Vec<_> = blocks.into_iter().filter(|block| !block.is_empty()).collect();
        self.blocks.extend(heading.filter(|_| !blocks.is_empty()).map(Block::Heading));
        self.blocks.extend(blocks);
    }

    pub fn markdown(&self) -> String {
        crate::markdown::page(self)
    }

    pub fn terminal(&self) -> String {
        crate::terminal::page(self)
    }
}
