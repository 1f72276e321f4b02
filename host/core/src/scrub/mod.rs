//! Takes keys, cookies and personal data out of whatever is about to be written.
//!
//! A [`Scrubber`] first learns values from the places that name them, and then replaces them
//! everywhere. A stand-in depends only on its value, so a later request can be scrubbed to match.

mod bodies;
mod kinds;
mod learn;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::OnceLock;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use regex::{Regex, RegexBuilder};

use self::kinds::Kind;
pub use self::kinds::{SECRET, holds_a_secret, names_a_secret};
use crate::http::{Head, Headers, Request};

const PATH_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// A stretch of text, and its stand-in.
type Find = (Range<usize>, String);

#[derive(Default)]
pub struct Scrubber {
    /// Replaced wherever they appear.
    known: BTreeMap<String, (Kind, String)>,
    /// By a field's name and value: replaced there, however short the value.
    fields: BTreeMap<(String, String), String>,
    /// Values that the user wants left as they are.
    kept: BTreeSet<String>,
    /// Words that are part of a person's name, but may well mean something else.
    ordinary_words: BTreeSet<String>,
    any_known: OnceLock<Option<Regex>>,
}

fn replace(text: &str, finds: impl IntoIterator<Item = Find>) -> String {
    let (mut scrubbed, mut done) = (String::new(), 0);
    for (span, stand_in) in finds {
        scrubbed.extend([&text[done..span.start], &stand_in]);
        done = span.end;
    }
    scrubbed + &text[done..]
}

/// The text without anything in the shape of a key, for an error message that is about to be stored.
pub fn without_keys(text: &str) -> String {
    let secrets = kinds::shapes(text).into_iter().filter(|(_, kind)| *kind == Kind::Secret);
    replace(text, apart(secrets.map(|(span, _)| (span, SECRET.into())).collect()))
}

/// For text that may be code: also without the strings that it assigns to names such as `password`.
pub fn without_credentials(text: &str) -> String {
    without_keys(&replace(text, kinds::assigned_secrets(text).map(|span| (span, SECRET.into()))))
}

/// Of finds that overlap, the first and longest.
fn apart(mut finds: Vec<Find>) -> Vec<Find> {
    finds.sort_by_key(|(span, _)| (span.start, std::cmp::Reverse(span.end)));
    let mut done = 0;
    finds.retain(|(span, _)| span.start >= done && std::mem::replace(&mut done, span.end) <= span.start);
    finds
}

impl Scrubber {
    /// All that one request shows of itself.
    pub fn of(request: &Request) -> Self {
        let mut scrubber = Self::default();
        scrubber.learn_request(request);
        scrubber
    }

    fn any_known(&self) -> Option<&Regex> {
        let compile = || {
            let mut values: Vec<_> = self.known.keys().map(|value| regex::escape(value)).collect();
            values.sort_by_key(|value| std::cmp::Reverse(value.len()));
            let pattern = RegexBuilder::new(&values.join("|")).size_limit(usize::MAX).build();
            (!values.is_empty()).then(|| pattern.expect("literals are a valid pattern"))
        };
        self.any_known.get_or_init(compile).as_ref()
    }

    fn finds(&self, text: &str) -> Vec<Find> {
        let known = self.any_known().into_iter().flat_map(|any| any.find_iter(text)).filter_map(|found| {
            let (kind, stand_in) = &self.known[found.as_str()];
            let (before, after) = (&text[..found.start()], &text[found.end()..]);
            let is_in_a_word = after.starts_with(char::is_alphanumeric)
                || (before.ends_with(char::is_alphanumeric) && !before.ends_with("\\n"));
            (*kind == Kind::Secret || !is_in_a_word).then(|| (found.range(), stand_in.clone()))
        });
        let shaped =
            kinds::shapes(text).into_iter().map(|(span, kind)| (span.clone(), kind.stand_in(&text[span])));
        let mut finds = apart(known.chain(shaped).collect());
        finds
            .retain(|(span, stand_in)| text[span.clone()] != *stand_in && !self.is_kept(&text[span.clone()]));
        finds
    }

    /// For free text, or JSON.
    pub fn text(&self, text: &str) -> String {
        if bodies::is_json(text) { self.json(text) } else { replace(text, self.finds(text)) }
    }

    fn field(&self, name: &str, value: &str) -> String {
        self.fields.get(&(name.into(), value.into())).cloned().unwrap_or_else(|| self.text(value))
    }

    /// A path, with any query.
    pub fn path(&self, path: &str) -> String {
        let (path, query) = path.split_once('?').map_or((path, None), |(path, query)| (path, Some(query)));
        let segment = |segment: &str| {
            let plain = percent_decode_str(segment).decode_utf8_lossy();
            let scrubbed = self.text(&plain);
            match scrubbed == plain {
                true => segment.to_owned(),
                false if segment == plain => scrubbed.replace(' ', "%20"),
                false => utf8_percent_encode(&scrubbed, PATH_ESCAPES).to_string(),
            }
        };
        let path = self.text(&path.split('/').map(segment).collect::<Vec<_>>().join("/"));
        query.map_or(path.clone(), |query| format!("{path}?{}", self.form(query)))
    }

    /// Of the headers, only the content type is left: no other is ever stored or matched.
    pub fn request(&self, request: &Request) -> Request {
        Request {
            service: request.service,
            method: request.method.clone(),
            path: self.path(&request.path),
            headers: request.headers.get("content-type").map(Headers::content_type).unwrap_or_default(),
            body: self.body(&request.headers, &request.body).into(),
        }
    }

    pub fn head(&self, head: &Head) -> Head {
        let header = |(name, value): &(String, String)| {
            let value = match (name.as_str(), value.split_once('=')) {
                ("set-cookie", Some((cookie, _))) => format!("{cookie}={SECRET}; Path=/"),
                _ if names_a_secret(name) => SECRET.into(),
                _ => self.text(value),
            };
            (name.clone(), value)
        };
        let headers = Headers::new(head.headers.fields().iter().map(header).collect());
        Head { status: head.status, headers: headers.unwrap_or_default() }
    }

    /// Each stand-in that this body would get, with the value that it stands for.
    pub fn originals(&self, body: &str) -> BTreeMap<String, String> {
        let finds = self.finds(body).into_iter().rev();
        finds.map(|(span, stand_in)| (stand_in, body[span].to_owned())).collect()
    }
}
