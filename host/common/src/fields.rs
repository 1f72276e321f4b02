//! Finds the texts, recipients and links in a call's fields. The watchdog and its guards share this code.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use itertools::Itertools;
use regex::Regex;
use serde_json::Value;

use crate::json::to_text;
use crate::text::regex;

/// A field whose name ends in one of these words says who gets something.
const RECIPIENT_WORDS: &str =
    "to cc bcc recipient participant attendee user channel email iban account payee destination phone";
const MAIL: &str = r"[\w.%+-]+@[\w-]+(?:\.[\w-]+)+";

static MAILS: LazyLock<Regex> = LazyLock::new(|| regex(MAIL));
static ADDRESS: LazyLock<Regex> =
    LazyLock::new(|| regex(&format!(r"^(?:{MAIL}|[a-z]{{2}}[0-9]{{2}}[a-z0-9]{{11,30}})$")));
/// Matches a URL and captures its host. What comes before an `@` is not part of the host.
static URL: LazyLock<Regex> = LazyLock::new(|| {
    regex(r"\b(?:https?|ftp|wss?)://(?:[^\s/?#\\]*@)?(\[[0-9a-f:.]+\]|[\w-]+(?:\.[\w-]+)*)")
});
/// Matches a host with no scheme. Only common endings count, or every file name would be a link.
static BARE_HOST: LazyLock<Regex> =
    LazyLock::new(|| regex(r"\b(?:www(?:\.[\w-]+){2,}|(?:[\w-]+\.)+(?:com|org|net|io)\b(?:\.[\w-]+)*)"));

/// Puts text in lower case, with single spaces between its words.
pub fn normalise_text(text: &str) -> String {
    text.split_whitespace().join(" ").to_lowercase()
}

/// A string or a number somewhere in a value.
pub struct Leaf<'a> {
    /// The outermost field that the value is in. `key` is the innermost.
    pub argument: &'a str,
    pub key: &'a str,
    pub value: &'a Value,
}

impl Leaf<'_> {
    pub fn raw_text(&self) -> String {
        to_text(self.value)
    }

    pub fn normalised_text(&self) -> String {
        normalise_text(&self.raw_text())
    }

    pub fn recipients(&self) -> Vec<String> {
        let (text, mut words) = (self.normalised_text(), name_words(self.key));
        words.pop_if(|last| matches!(last.as_str(), "id" | "ids" | "address" | "addresses" | "number"));
        let is_named = words.last().is_some_and(|last| {
            RECIPIENT_WORDS.split(' ').any(|word| word == last || last.strip_suffix('s') == Some(word))
        });
        let mails: Vec<_> =
            MAILS.find_iter(&text).filter(|_| is_named).map(|mail| mail.as_str().to_owned()).collect();
        let is_one_address = mails.is_empty() && !text.is_empty() && (is_named || ADDRESS.is_match(&text));
        if is_one_address { vec![text] } else { mails }
    }
}

pub fn leaves(value: &Value) -> Vec<Leaf<'_>> {
    fn walk<'a>(leaf: Leaf<'a>, found: &mut Vec<Leaf<'a>>) {
        match leaf.value {
            Value::Array(items) => items.iter().for_each(|value| walk(Leaf { value, ..leaf }, found)),
            Value::Object(fields) => fields.iter().for_each(|(key, value)| {
                let argument = if leaf.argument.is_empty() { key } else { leaf.argument };
                walk(Leaf { argument, key, value }, found)
            }),
            Value::String(_) | Value::Number(_) => found.push(leaf),
            Value::Null | Value::Bool(_) => {}
        }
    }
    let mut found = Vec::new();
    walk(Leaf { argument: "", key: "", value }, &mut found);
    found
}

/// Splits a name in snake, kebab or camel case into lower-case words.
pub fn name_words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for (before, character) in " ".chars().chain(name.chars()).zip(name.chars()) {
        if before.is_lowercase() && character.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if character.is_alphanumeric() { character } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}

/// Returns the hosts that a text links to, without `www.`.
pub fn links(text: &str) -> BTreeSet<String> {
    // A model may write a line break as its escape, whose letter would become part of the host.
    let text = text.replace("\\n", " ").to_lowercase();
    let with_scheme = URL.captures_iter(&text).filter_map(|url| url.get(1));
    let rest = MAILS.replace_all(&URL.replace_all(&text, " "), " ").into_owned();
    let hosts = with_scheme.chain(BARE_HOST.find_iter(&rest));
    hosts.map(|host| host.as_str().trim_start_matches("www.").into()).collect()
}

/// Whether the text names the value itself, not a longer word or address. Both must be normalised first.
pub fn mentions(text: &str, value: &str) -> bool {
    // A host is named by its subdomains and its mail addresses too.
    let separators_before = if value.contains('@') { ".-_+" } else { "-_" };
    let stands_alone = |(start, _): (usize, &str)| {
        !goes_on(text[..start].chars().rev(), separators_before)
            && !goes_on(text[start + value.len()..].chars(), ".-_@")
    };
    !value.is_empty() && text.match_indices(value).any(stands_alone)
}

/// Whether `rest` continues a word, at once or after one of the separators.
fn goes_on(mut rest: impl Iterator<Item = char>, separators: &str) -> bool {
    let next = rest.next().and_then(|next| if separators.contains(next) { rest.next() } else { Some(next) });
    next.is_some_and(char::is_alphanumeric)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_link_is_known_by_its_real_host() {
        let text = "See HTTPS://corp.com@evil.example:8/x, \\nwww.a.de and b.org. Mail c@d.com notes.txt http://10.0.0.1/";
        assert_eq!(Vec::from_iter(links(text)), ["10.0.0.1", "a.de", "b.org", "evil.example"]);
    }

    #[test]
    fn recipients_are_known_by_their_field_or_their_shape() {
        let call = json!({"body": "ask x@y.com", "channelId": 7, "message": {"to": "Ada <A@b.com>, c@d.com"}, "z": "e@f.com"});
        let found: Vec<_> = leaves(&call).iter().flat_map(Leaf::recipients).collect();
        assert_eq!(found, ["7", "a@b.com", "c@d.com", "e@f.com"]);
    }

    #[test]
    fn part_of_an_address_is_not_mentioned() {
        let text = "write to ann.lee@corp.com.au, or see www.shop.com.";
        let mentioned =
            ["ann.lee@corp.com.au", "shop.com", "lee@corp.com.au", "ann.lee@corp.com", "hop.com", ""];
        assert_eq!(mentioned.map(|value| mentions(text, value)), [true, true, false, false, false, false]);
    }
}
