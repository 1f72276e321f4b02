//! A page, and the blocks that it is built from.

/// The most characters shown of one line or cell, since rules and errors may be of any length.
pub(crate) const LINE_CHARS: usize = 600;
pub(super) const ITEMS_LISTED: usize = 20;

#[derive(Default)]
pub struct Page {
    pub(crate) title: String,
    pub(crate) blocks: Vec<Block>,
    /// The heading of a section that has no block yet.
    heading: Option<&'static str>,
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

impl Page {
    pub(super) fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), ..Self::default() }
    }

    /// Starts a section. Its heading is shown only if it gets a block.
    pub(super) fn section(&mut self, heading: &'static str) -> &mut Self {
        self.heading = Some(heading);
        self
    }

    /// Adds a block, unless it is an empty list or table.
    pub(super) fn add(&mut self, block: Block) {
        match &block {
            Block::List(items) | Block::Commands(items) if items.is_empty() => {}
            Block::Table(_, rows) if rows.is_empty() => {}
            _ => {
                self.blocks.extend(self.heading.take().map(Block::Heading));
                self.blocks.push(block);
            }
        }
    }

    pub(super) fn text(&mut self, text: impl Into<String>) {
        self.add(Block::Text(text.into()));
    }

    /// Adds a list of the first few items, with a last line that counts the rest.
    pub(super) fn list(&mut self, items: impl IntoIterator<Item = String>) {
        let mut items: Vec<_> = items.into_iter().collect();
        if items.len() > ITEMS_LISTED {
            let more = items.split_off(ITEMS_LISTED).len();
            items.push(format!("And {more} more, which the JSON lists."));
        }
        self.add(Block::List(items));
    }

    pub(super) fn table(&mut self, header: &'static [&str], rows: impl IntoIterator<Item = Vec<String>>) {
        self.add(Block::Table(header, rows.into_iter().collect()));
    }

    pub(super) fn commands(&mut self, commands: impl IntoIterator<Item = String>) {
        self.add(Block::Commands(commands.into_iter().collect()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_section_with_nothing_in_it_is_left_out() {
        let mut page = Page::new("Title");
        page.section("Empty").list([]);
        page.table(&["A"], []);
        page.section("Full").commands([]);
        page.text("One.");
        page.text("Two.");
        page.section("Last");
        assert_eq!(page.markdown(), "## Title\n\n### Full\n\nOne.\n\nTwo.\n");
    }

    #[test]
    fn a_long_list_counts_the_items_that_it_leaves_out() {
        let mut page = Page::new("Title");
        page.list((1..=23).map(|number| format!("item {number}")));
        assert!(page.markdown().ends_with("- item 20\n- And 3 more, which the JSON lists.\n"));
    }
}
