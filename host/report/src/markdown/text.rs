//! Escapes text, and renders lists, tables, code and whole pages.

use bulwark_common::text::{clip, one_line};

use crate::page::{Block, LINE_CHARS, Page};

/// Escapes text so that it cannot become markup, a link, a mention or a new table row.
pub fn escape(raw: &str) -> String {
    let line = one_line(raw);
    // At the start of a line, these begin a list, a horizontal rule or a GitLab quick action.
    let starts_a_block = line.starts_with(['-', '+', '=', '/'])
        || line.strip_prefix(|first: char| first.is_ascii_digit()).is_some_and(|rest| {
            let rest = rest.trim_start_matches(|digit: char| digit.is_ascii_digit());
            rest.starts_with(". ") || rest.starts_with(") ")
        });
    let mut escaped = String::from(if starts_a_block { "\u{200b}" } else { "" });
    let mut characters = line.chars().peekable();
    while let Some(character) = characters.next() {
        let is_within_a_word = escaped.ends_with(char::is_alphanumeric)
            && characters.peek().is_some_and(|next| next.is_alphanumeric());
        match character {
            // An underscore between two letters or digits never marks emphasis.
            '_' if is_within_a_word => escaped.push(character),
            '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '~' | '&' | '$' => {
                escaped.extend(['\\', character])
            }
            // A backslash does not stop mentions and references, so add a zero-width space.
            '@' | '#' => escaped.extend([character, '\u{200b}']),
            '!' | '%' if characters.peek().is_some_and(|next| next.is_alphanumeric()) => {
                escaped.extend([character, '\u{200b}'])
            }
            _ => escaped.push(character),
        }
    }
    escaped.replace("://", ":\u{200b}//").replace("www.", "www\u{200b}.")
}

/// Escapes one of Bulwark's own sentences, keeping its `quoted names` as code.
pub fn escape_keeping_code(raw: &str) -> String {
    let parts: Vec<_> = raw.split('`').collect();
    if parts.len() % 2 == 0 {
        return escape(raw);
    }
    let render = |(index, part): (usize, &&str)| match index % 2 {
        // In a table, a backslash could undo the escape of a `|`, and end the cell within the code.
        1 if !part.trim().is_empty() && !part.contains('\\') => {
            format!("`{}`", one_line(part).replace('|', "\\|"))
        }
        _ => {
            let before = if part.starts_with(' ') { " " } else { "" };
            let after = if part.ends_with(' ') && !part.trim().is_empty() { " " } else { "" };
            format!("{before}{}{after}", escape(part))
        }
    };
    parts.iter().enumerate().map(render).collect()
}

/// Shows a name, such as an endpoint's or a file's, as code.
pub fn code(name: &str) -> String {
    if name.contains('`') { escape(name) } else { escape_keeping_code(&format!("`{name}`")) }
}

/// Renders a code block, with a fence long enough that the contents cannot close it.
pub fn code_block(language: &str, contents: &str) -> String {
    let longest_run = contents.split(|character| character != '`').map(str::len).max().unwrap_or_default();
    let fence = "`".repeat(longest_run.max(2) + 1);
    format!("{fence}{language}\n{contents}\n{fence}\n")
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().map(|item| format!("- {item}\n")).collect()
}

/// Renders a table. The cells must already be escaped as Markdown.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: String = rows.into_iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("| {} |\n|{}\n{rows}", header.join(" | "), "---|".repeat(header.len()))
}

pub fn render_blocks(blocks: &[Block]) -> String {
    let line = |raw: &String| escape_keeping_code(&clip(raw, LINE_CHARS));
    let render = |next: &Block| match next {
        Block::Heading(title) => format!("### {title}\n"),
        Block::Text(said) => line(said) + "\n",
        Block::List(items) => list(items.iter().map(line)),
        Block::Table(header, rows) => table(header, rows.iter().map(|row| row.iter().map(line).collect())),
        Block::Commands(commands) => code_block("sh", &commands.join("\n")),
        Block::Quote(quoted) => quoted.lines().map(|quoted| format!("> {}\n", escape(quoted))).collect(),
    };
    blocks.iter().map(|next| format!("\n{}", render(next))).collect()
}

impl Page {
    pub fn markdown(&self) -> String {
        format!("## {}\n{}", escape(&self.title), render_blocks(&self.blocks))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agents_text_stays_text() {
        assert_eq!(
            escape("a|b\n# <img> [x](http://e) @all"),
            "a\\|b #\u{200b} \\<img\\> \\[x\\](http:\u{200b}//e) @\u{200b}all"
        );
        assert_eq!(escape_keeping_code("Under `a|b`, *one* `c` fails"), "Under `a\\|b`, \\*one\\* `c` fails");
        assert_eq!(
            ["/merge !2 50% off", "1. a"].map(escape),
            ["\u{200b}/merge !\u{200b}2 50% off", "\u{200b}1. a"]
        );
        assert_eq!(escape_keeping_code("`a\\|<b>`"), "a\\\\\\|\\<b\\>");
        assert_eq!(escape_keeping_code("a ` <b>"), "a \\` \\<b\\>");
        assert_eq!(escape("issue_refund _a_ a__b"), "issue_refund \\_a\\_ a\\_\\_b");
        assert_eq!(["get_*", "a` `<b>"].map(code), ["`get_*`", "a\\` \\`\\<b\\>"]);
        assert_eq!(code_block("", "x\n```\ny"), "````\nx\n```\ny\n````\n");
    }
}
