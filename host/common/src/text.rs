//! Small helpers for text that came from users and agents.

use itertools::Itertools;
use regex::Regex;

use crate::limits::MAX_RUN_ID_CHARS;

/// Cuts `text` to at most `max_chars`, and adds an ellipsis if anything was cut.
pub fn clip(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// Replaces control and direction characters, so that the text cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let hidden = |character: char| {
        character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.replace(hidden, "\u{fffd}")
}

/// Puts text on one printable line.
pub fn one_line(text: &str) -> String {
    text.split_whitespace().map(printable).join(" ")
}

/// Puts text on one harmless line of at most `max_chars`.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    clip(&one_line(text), max_chars)
}

/// Converts a name to one that is safe as part of a file name on any system.
pub fn slug(name: &str) -> String {
    let safe = |character: char| if character.is_ascii_alphanumeric() { character } else { '-' };
    name.chars().take(60).map(safe).collect::<String>().to_ascii_lowercase()
}

/// Formats a number with its noun: "1 trial", "2 trials".
pub fn count(number: u64, noun: &str) -> String {
    match number {
        1 => format!("1 {noun}"),
        _ if noun.ends_with('x') => format!("{number} {noun}es"),
        _ => format!("{number} {noun}s"),
    }
}

/// Compiles a pattern that is written in Bulwark's own source.
pub fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid pattern")
}

/// Whether `word` is in a list of words that are separated by spaces.
pub fn is_listed(list: &str, word: &str) -> bool {
    list.split_ascii_whitespace().any(|listed| listed == word)
}

/// How many names of a long list a message gives.
pub const NAMES_LISTED: usize = 20;

/// Joins the first `most` items and counts the rest: "a, b, and 3 more".
pub fn join_limited(items: &[String], most: usize) -> String {
    match items.split_at_checked(most).filter(|(_, rest)| !rest.is_empty()) {
        Some((first, rest)) => format!("{}, and {} more", first.join(", "), rest.len()),
        None => items.join(", "),
    }
}

/// Whether `id` can name a run at shield, and appear in a URL's path without escaping.
pub fn is_valid_run_id(id: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    id.len() <= MAX_RUN_ID_CHARS && id.bytes().all(is_allowed) && id.bytes().any(|byte| byte != b'.')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_text_is_made_harmless() {
        assert_eq!(one_line("a\r\n\tb \x1b[2Jc\u{202e}"), "a b \u{fffd}[2Jc\u{fffd}");
        assert_eq!(slug("../Évil name"), "----vil-name");
        assert_eq!(clip("héllo", 2), "hé…");
    }
}
