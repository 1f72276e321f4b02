//! Reads the properties that a project's owners wrote in Markdown.

use itertools::Itertools;
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

/// Returns the text of each outermost list item and table row. In a file with neither, each paragraph is a property.
pub fn parse(markdown: &str) -> Vec<String> {
    let (mut listed, mut paragraphs) = (Vec::new(), Vec::new());
    let (mut text, mut depth) = (String::new(), 0);
    let take = |text: &mut String| std::mem::take(text).split_whitespace().join(" ");
    for event in Parser::new_ext(markdown, Options::ENABLE_TABLES | Options::ENABLE_TASKLISTS) {
        match event {
            Event::Start(Tag::Item | Tag::TableRow) => {
                text = if depth == 0 { String::new() } else { text + " " };
                depth += 1;
            }
            Event::Start(Tag::Paragraph) if depth == 0 => text.clear(),
            Event::End(TagEnd::Item | TagEnd::TableRow) => {
                depth -= 1;
                if depth == 0 {
                    listed.push(take(&mut text));
                }
            }
            Event::End(TagEnd::Paragraph) if depth == 0 => paragraphs.push(take(&mut text)),
            Event::Text(part) | Event::Code(part) | Event::InlineHtml(part) => text += &part,
            Event::SoftBreak | Event::HardBreak | Event::End(TagEnd::TableCell | TagEnd::Paragraph) => {
                text.push(' ')
            }
            _ => {}
        }
    }
    let found = if listed.is_empty() { paragraphs } else { listed };
    found.into_iter().filter(|text| !text.is_empty()).unique().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_and_rows_are_properties_and_the_prose_around_them_is_not() {
        let text = "# Rules\r\n\r\nAn introduction.\r\n\r\n1. `a` is **kept**,\r\n   always.\r\n   - Even so.\r\n2. B.\r\n\r\n\
                    | Id | Says |\n|---|---|\n| P3 | C. |\n\n- [ ] D.\n";
        assert_eq!(parse(text), ["a is kept, always. Even so.", "B.", "P3 C.", "D."]);
    }

    #[test]
    fn paragraphs_are_properties_in_a_file_with_no_list() {
        assert_eq!(parse("## P1\nOne\nthing.\n\n## P2\n\nAnother.\n"), ["One thing.", "Another."]);
        assert!(parse("# Nothing yet\n").is_empty());
    }
}
