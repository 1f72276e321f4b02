//! Learns secrets and personal data from the headers, fields and variables that name them.

use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use regex::Regex;
use serde_json::Value;

use super::kinds::{self, Kind, names_a_person, names_a_secret};
use super::{Scrubber, bodies};
use crate::http::{Headers, Request};

/// A shorter value could be anything, so it is replaced only in the field that named it.
const MIN_LOOSE_CHARS: usize = 6;
/// A postal code.
const MIN_DETAIL_CHARS: usize = 5;
/// Stands in for a number.
const ZERO: &str = "0";
const MIN_NAME_CHARS: usize = 3;
/// Shorter cookies hold settings, such as a language.
const MIN_COOKIE_CHARS: usize = 12;
const SIGNS_OF_A_PERSON: [&str; 6] =
    ["email", "email_address", "emailAddress", "phone", "phone_number", "dob"];

static MULTIPART_FIELD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("; name=\"([^\"]+)\"\r\n\r\n([^\r\n]+)\r\n").expect("a valid pattern"));

static XML_FIELD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("<([A-Za-z][A-Za-z0-9_:.-]*)[^<>]*>([^<>]+)</").expect("a valid pattern"));

impl Scrubber {
    /// Leaves this value as it is, or with `@DOMAIN` every address there. Call it before anything is learned.
    pub fn keep(&mut self, value: &str) {
        self.kept.insert(value.into());
    }

    pub(super) fn is_kept(&self, value: &str) -> bool {
        let is_of_kept_domain =
            |at: usize| self.kept.iter().any(|kept| kept.eq_ignore_ascii_case(&value[at..]));
        self.kept.contains(value)
            || (!value.contains([' ', ',']) && value.rfind('@').is_some_and(is_of_kept_domain))
    }

    /// The agent's source. A word of it is not taken for part of a name, or its prompts would stop matching.
    pub fn know_source(&mut self, source: &str) {
        let words =
            source.split(|c: char| !c.is_alphanumeric()).filter(|word| word.starts_with(char::is_uppercase));
        self.ordinary_words.extend(words.map(String::from));
    }

    /// A value that the user asked to have scrubbed.
    pub fn learn_personal(&mut self, value: &str) {
        self.remember(value, Kind::Detail);
    }

    /// The value of a header, a query's field or an environment variable, if its name says that it is a secret.
    pub fn learn_named(&mut self, name: &str, value: &str) {
        if names_a_secret(name) && !value.is_empty() {
            self.learn(name, value, Kind::Secret);
        }
    }

    fn remember(&mut self, value: &str, kind: Kind) {
        let stand_in = kind.stand_in(value);
        if value.is_empty() || value == stand_in || self.is_kept(value) {
            return;
        }
        // As it looks in a URL, and in JSON that is quoted in other text.
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ (b'"' | b'\\')) => format!("\\{}", char::from(byte)),
            Ok(byte @ ..0x80) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        let encoded = percent_encoding::utf8_percent_encode(value, super::PATH_ESCAPES).to_string();
        for spelling in [value.into(), value.encode_utf16().map(escape).collect(), encoded] {
            self.known.entry(spelling).or_insert((kind, stand_in.clone()));
        }
        if kind == Kind::Name && !self.ordinary_words.contains(&value.to_uppercase()) {
            // An agent that shouts a name will shout its stand-in.
            self.known.entry(value.to_uppercase()).or_insert((kind, stand_in.to_uppercase()));
        }
        self.any_known.take();
    }

    fn learn(&mut self, name: &str, value: &str, kind: Kind) {
        if self.is_kept(value) {
            return;
        }
        self.fields.insert((name.into(), value.into()), kind.stand_in(value));
        let words: Vec<_> = value.split_whitespace().collect();
        if kind == Kind::Name {
            for word in words.iter().filter(|word| word.chars().count() >= MIN_NAME_CHARS) {
                if word.starts_with(|first: char| !first.is_lowercase())
                    && !self.ordinary_words.contains(*word)
                {
                    self.remember(word, kind);
                }
            }
        }
        let shortest = if kind == Kind::Detail { MIN_DETAIL_CHARS } else { MIN_LOOSE_CHARS };
        if value.len() >= shortest && (kind != Kind::Name || words.len() > 1) {
            self.remember(value, kind);
        }
    }

    pub fn learn_request(&mut self, request: &Request) {
        for (name, value) in form_urlencoded::parse(request.path_and_query().1.as_bytes()) {
            self.learn_named(&name, &value);
            self.learn_field(&name, &value, false);
            // As OAuth sends one.
            if name == "code" && kinds::is_random(&value) {
                self.learn(&name, &value, Kind::Secret);
            }
        }
        self.learn_message(&request.headers, &request.body);
    }

    /// From a request's or a response's headers and body.
    pub fn learn_message(&mut self, headers: &Headers, body: &[u8]) {
        headers.fields().iter().for_each(|(name, value)| self.learn_header(name, value));
        let text = String::from_utf8_lossy(body);
        if bodies::is_form(headers, &text) {
            for (name, value) in form_urlencoded::parse(body) {
                self.learn_field(&name, &value, name.split(['[', ']']).any(names_a_person));
            }
        }
        MULTIPART_FIELD.captures_iter(&text).for_each(|field| self.learn_field(&field[1], &field[2], false));
        for field in XML_FIELD.captures_iter(&text).take_while(|_| text.trim_start().starts_with('<')) {
            self.learn_field(field[1].rsplit(':').next().unwrap_or_default(), field[2].trim(), false);
        }
        text.lines().filter_map(|line| line.strip_prefix("data:")).for_each(|data| self.learn_text(data));
        self.learn_text(&text);
    }

    fn learn_header(&mut self, name: &str, value: &str) {
        if name == "cookie" || name == "set-cookie" {
            let cookies = value.split(';').take(if name == "cookie" { usize::MAX } else { 1 });
            for (cookie, value) in cookies.filter_map(|cookie| cookie.trim().split_once('=')) {
                if value.len() >= MIN_COOKIE_CHARS || names_a_secret(cookie) {
                    self.learn(cookie, value.trim_matches('"'), Kind::Secret);
                }
            }
            return;
        }
        let credential = value.split_once(' ').map_or(value, |(_, credential)| credential.trim());
        self.learn_named(name, credential);
        let basic = value.strip_prefix("Basic ").and_then(|pair| BASE64_STANDARD.decode(pair).ok());
        if let Some((user, password)) =
            basic.as_deref().and_then(|pair| str::from_utf8(pair).ok()?.split_once(':'))
        {
            // Some services take the key as the user's name.
            self.learn_named(name, if password.len() < MIN_LOOSE_CHARS { user } else { password });
        }
    }

    /// From a task, or any other text that may be JSON.
    pub fn learn_text(&mut self, text: &str) {
        if text.trim_start().starts_with(['{', '[']) {
            serde_json::from_str(text).iter().for_each(|value| self.learn_json("", value, false));
        }
    }

    fn learn_field(&mut self, name: &str, value: &str, of_a_person: bool) {
        match kinds::of_field(name, value, of_a_person) {
            Some(kind) => self.learn(name, value, kind),
            None => self.learn_text(value),
        }
    }

    fn learn_json(&mut self, name: &str, value: &Value, of_a_person: bool) {
        match value {
            Value::String(text) => self.learn_field(name, text, of_a_person),
            Value::Number(number)
                if kinds::of_field(name, &number.to_string(), false).is_some()
                    && !name.to_lowercase().contains("token") =>
            {
                let digits = number.to_string();
                if self.is_kept(&digits) {
                    return;
                }
                if digits.len() >= MIN_LOOSE_CHARS {
                    self.known.entry(digits.clone()).or_insert((Kind::Detail, ZERO.into()));
                    self.any_known.take();
                }
                self.fields.insert((name.into(), digits), ZERO.into());
            }
            Value::Array(items) => items.iter().for_each(|item| self.learn_json(name, item, of_a_person)),
            Value::Object(fields) => {
                let has_sign =
                    SIGNS_OF_A_PERSON.iter().any(|sign| fields.get(*sign).is_some_and(Value::is_string));
                // As in {"name": "api_key", "value": "…"}.
                let label = ["name", "key"].iter().find_map(|label| fields.get(*label)?.as_str());
                if let Some((label, value)) = label.zip(fields.get("value").and_then(Value::as_str)) {
                    self.learn_field(label, value, false);
                }
                let is_person = has_sign || names_a_person(name);
                fields.iter().for_each(|(name, field)| self.learn_json(name, field, is_person));
            }
            _ => {}
        }
    }
}
