//! Learns secrets and personal data from the headers, fields and variables that name them.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulwark_common::http::{Headers, Request};
use bulwark_protocols::is_idempotency_header;
use percent_encoding::percent_decode_str;
use url::Url;

use crate::kinds::ScrubScope;
use crate::kinds::SensitiveKind::{self, *};
use crate::known::Spelling;
use crate::names::{FieldName, NameLocation, is_secret_cookie, is_secret_name};
use crate::scrubber::Scrubber;
use crate::stand_ins::is_stand_in;
use crate::values::{is_random, is_short_number};
use crate::walk::{PartRole, TextPart, Walker};
use crate::{patterns, values};

/// The shortest secret that is learned. A shorter one is replaced only in the field that named it.
const MIN_SECRET_CHARS: usize = 6;
/// The shortest personal detail that is learned, which is the length of a postal code.
const MIN_DETAIL_CHARS: usize = 5;
const MIN_NAME_CHARS: usize = 2;

impl Scrubber {
    /// Exempts a value from scrubbing, or all addresses at a domain given as `@DOMAIN`. Call before learning.
    pub fn keep(&mut self, value: &str) {
        self.kept.insert(value.into());
    }

    /// Exempts the agent's source words from being learned as names, so that its prompts still match.
    pub fn exempt_source_words(&mut self, source: &str) {
        let words =
            source.split(|c: char| !c.is_alphanumeric()).filter(|word| word.starts_with(char::is_uppercase));
        self.source_words.extend(words.map(String::from));
    }

    /// Learns a value that the user asked to have scrubbed.
    pub fn learn_personal(&mut self, value: &str) {
        if value.is_empty() {
            return;
        }
        self.learned.add_in_any_case(PersonalDetail, value);
        if value.split(' ').all(values::is_capitalised) {
            self.learn_name(value);
        }
    }

    pub fn learn_secret(&mut self, value: &str) {
        self.learn(Secret, values::without_auth_scheme(value));
    }

    fn learn(&mut self, kind: SensitiveKind, value: &str) {
        let shortest = if kind == PersonalDetail { MIN_DETAIL_CHARS } else { MIN_SECRET_CHARS };
        match kind {
            _ if is_stand_in(value) || self.is_kept(value) || values::is_placeholder(value) => {}
            // Email addresses and card numbers are found by pattern, so they need not be learned.
            Email | Card if !patterns::find_personal_data(value).is_empty() => {}
            Name => self.learn_name(value),
            // Skip plain words, or an agent could hide any word in a report by calling it a password.
            _ if self.scope == ScrubScope::Secrets && values::is_word(value) => {}
            // The watchdog quotes values in lower case.
            _ if self.scope == ScrubScope::Secrets && value.len() >= shortest => {
                self.learned.add(kind, value);
                self.learned.add_spelling(value.to_lowercase(), kind, value, Spelling::Same);
            }
            _ if value.len() >= shortest => self.learned.add(kind, value),
            _ => {}
        }
    }

    fn learn_name(&mut self, name: &str) {
        let words: Vec<_> = name.split_whitespace().map(|word| word.trim_end_matches([',', '.'])).collect();
        if words.iter().any(|word| is_stand_in(word)) {
            return;
        }
        if words.len() > 1 {
            self.learned.add_in_any_case(Name, name);
        }
        for word in words {
            let (length, upper) = (word.chars().count(), word.to_uppercase());
            let is_capital = word.starts_with(|first: char| first.is_alphabetic() && !first.is_lowercase());
            let is_ordinary = values::is_common_word(word) || self.source_words.contains(word);
            if length >= MIN_NAME_CHARS && is_capital && !is_ordinary {
                self.learned.add(Name, word);
                if length > MIN_NAME_CHARS && !self.source_words.contains(&upper) {
                    self.learned.add_spelling(upper, Name, word, Spelling::Upper);
                }
            }
        }
    }

    /// Runs `walk`, and learns each sensitive value that it visits.
    fn learn_from<T>(&mut self, walk: impl FnOnce(&mut Walker) -> T) {
        let (scope, mut found) = (self.scope.max(ScrubScope::Secrets), Vec::new());
        let mut visit = |TextPart { text, role, name }: TextPart| {
            let is_id = || FieldName::new(name).is_identifier();
            let spans = match role {
                PartRole::Text | PartRole::Number if is_short_number(text) && is_id() => {
                    self.short_ids.insert(text.into());
                    Vec::new()
                }
                PartRole::Text if is_id() && !text.contains(' ') => patterns::find_secrets(text),
                PartRole::Text => patterns::find(scope, text),
                PartRole::Named(kind) => vec![(0..text.len(), kind)],
                _ => Vec::new(),
            };
            found.extend(spans.into_iter().map(|(span, kind)| (kind, text[span].to_owned())));
            Vec::new()
        };
        walk(&mut Walker { visit: &mut visit, scope });
        found.into_iter().for_each(|(kind, value)| self.learn(kind, &value));
    }

    /// Learns from a task, or any other text.
    pub fn learn_text(&mut self, text: &str) {
        self.learn_from(|walk| walk.text(text, ""));
    }

    /// Learns the secrets in a variable. An agent's random value counts, unless it is named as an id or such.
    pub(crate) fn learn_variable(&mut self, name: &str, value: &str, is_agent_variable: bool) {
        let (words, value) = (FieldName::new(name), value.trim());
        let is_named = words.names_a_secret(value, NameLocation::Variable);
        let is_path = value.starts_with(['/', '.', '~']) && (!is_random(value) || Path::new(value).exists());
        match Url::parse(value).ok().filter(|_| values::is_url(value)) {
            _ if is_path || value.len() < MIN_SECRET_CHARS => {}
            Some(url) => self.learn_url(&url, is_named || words.has("webhook"), is_agent_variable),
            None if value.starts_with('{') && value.contains('"') => {
                self.learn_from(|walk| walk.text(value, name))
            }
            None if is_named || (is_agent_variable && is_random(value) && !words.is_descriptive()) => {
                self.learn_secret(value);
                // One variable may hold several keys, or a user name and a key.
                let parts = value.split([',', ':', ';']).filter(|part| is_random(part));
                parts.for_each(|part| self.learn(Secret, part));
            }
            None if is_agent_variable => self.learn_text(value),
            None => {}
        }
    }

    /// Learns only the secret parts of a URL, so that the scrubbed value is still a URL.
    fn learn_url(&mut self, url: &Url, is_secret: bool, is_agent_variable: bool) {
        let is_unreadable = |part: &str| !values::is_readable(part) && !values::is_digits(part);
        let is_key =
            |part: &&str| if is_secret { is_unreadable(part) } else { is_agent_variable && is_random(part) };
        let parts = url.path().split('/').chain([url.username()]).filter(is_key);
        for part in parts.chain(url.password()) {
            self.learn(Secret, &percent_decode_str(part).decode_utf8_lossy());
        }
        self.learn_text(&format!("?{}", url.query().unwrap_or_default()));
    }

    pub fn learn_request(&mut self, request: &Request) {
        request.headers.fields().iter().for_each(|(name, value)| self.learn_request_header(name, value));
        self.learn_text(&request.path);
        self.learn_from(|walk| walk.body(&request.headers, &request.body));
    }

    pub(crate) fn learn_request_header(&mut self, name: &str, value: &str) {
        // A service may take its key in a header of any name.
        let is_distinctive =
            is_random(value) && !values::is_prefixed_id(value) && !value.contains([';', ',']);
        if is_distinctive && !FieldName::new(name).is_descriptive() && !is_idempotency_header(name) {
            self.learn(Secret, value);
        }
        self.learn_header(name, value);
    }

    /// Learns from the headers and the body of a response.
    pub fn learn_response(&mut self, headers: &Headers, body: &[u8]) {
        headers.fields().iter().for_each(|(name, value)| self.learn_header(name, value));
        self.learn_from(|walk| walk.body(headers, body));
    }

    fn learn_header(&mut self, name: &str, value: &str) {
        if name == "cookie" || name == "set-cookie" {
            let cookies = value.split(';').take(if name == "cookie" { usize::MAX } else { 1 });
            let cookies = cookies.filter_map(|cookie| cookie.trim().split_once('='));
            for (_, value) in cookies.filter(|(name, value)| is_secret_cookie(name, value)) {
                self.learn(Secret, value.trim_matches('"'));
                self.learn(Secret, &percent_decode_str(value).decode_utf8_lossy());
            }
            return;
        }
        self.learn_from(|walk| walk.parameter(value, name));
        if is_secret_name(name) {
            // A scheme may have any name, and may list several values, as OAuth 1 and AWS do.
            let parts = value.split([' ', ',', '=', '"']).filter(|part| is_random(part) && *part != value);
            let whole = value.split_once(' ').map(|(_, rest)| rest).filter(|rest| !rest.contains(' '));
            parts.chain(whole).for_each(|part| self.learn(Secret, part));
        }
        let basic = value.strip_prefix("Basic ").and_then(|pair| BASE64_STANDARD.decode(pair).ok());
        let pair = basic.and_then(|pair| String::from_utf8(pair).ok()).unwrap_or_default();
        if let Some((user, password)) = pair.split_once(':') {
            // Some services take the key as the user name.
            self.learn(Secret, if password.len() < MIN_SECRET_CHARS { user } else { password });
        }
    }
}
