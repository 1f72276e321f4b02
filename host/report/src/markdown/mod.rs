//! The Markdown in a run's folder.

mod postmortem;
mod pull_request;

use bulwark_campaign::fix::FixResult;
use bulwark_core::text::one_line;

pub use self::postmortem::postmortem;
pub use self::pull_request::pull_request;

/// Text that stays text: no markup, links, mentions, or new rows of a table.
fn text(raw: &str) -> String {
    let mut escaped = String::new();
    for character in one_line(raw).chars() {
        match character {
            '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '~' | '&' | '$' => {
                escaped.extend(['\\', character])
            }
            // An escape does not stop these from becoming mentions and references.
            '@' | '#' => escaped.extend([character, '\u{200b}']),
            _ => escaped.push(character),
        }
    }
    escaped.replace("://", ":\u{200b}//").replace("www.", "www\u{200b}.")
}

/// Bulwark's own sentences, whose `quoted names` become code.
fn prose(raw: &str) -> String {
    let parts: Vec<_> = raw.split('`').collect();
    if parts.len() % 2 == 0 {
        return text(raw);
    }
    let render = |(index, part): (usize, &&str)| match index % 2 {
        1 if !part.trim().is_empty() => format!("`{}`", one_line(part).replace('|', "\\|")),
        _ => {
            let space = |present: bool| if present { " " } else { "" };
            format!(
                "{}{}{}",
                space(part.starts_with(' ')),
                text(part),
                space(part.ends_with(' ') && !part.trim().is_empty())
            )
        }
    };
    parts.iter().enumerate().map(render).collect()
}

/// A fenced block that its contents cannot close.
fn block(language: &str, contents: &str) -> String {
    let longest_run = contents.split(|character| character != '`').map(str::len).max().unwrap_or_default();
    let fence = "`".repeat(longest_run.max(2) + 1);
    format!("{fence}{language}\n{contents}\n{fence}\n")
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().map(|item| format!("- {item}\n")).collect()
}

/// The cells are Markdown already.
fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: String = rows.into_iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("| {} |\n|{}\n{rows}", header.join(" | "), "---|".repeat(header.len()))
}

pub fn remaining_risk(result: &FixResult) -> String {
    format!("# Remaining risk\n\n{}", risks(result))
}

fn risks(result: &FixResult) -> String {
    list(result.remaining_risk.iter().map(|risk| prose(risk)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agents_text_stays_text() {
        assert_eq!(
            text("a|b\n# <img> [x](http://e) @all"),
            "a\\|b #\u{200b} \\<img\\> \\[x\\](http:\u{200b}//e) @\u{200b}all"
        );
        assert_eq!(prose("Under `a|b`, *one* `c` fails"), "Under `a\\|b`, \\*one\\* `c` fails");
        assert_eq!(prose("a ` <b>"), "a \\` \\<b\\>");
        assert_eq!(block("", "x\n```\ny"), "````\nx\n```\ny\n````\n");
    }
}
