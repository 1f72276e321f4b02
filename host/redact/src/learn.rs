//! Learns secrets and personal data from the headers, fields and variables that name them.

use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulwark_common::http::{Headers, Request};
use percent_encoding::percent_decode_str;

use crate::known::{Case, Known};
use crate::names::{Context, Name, Origin};
use crate::stand_ins::{Marks, is_stand_in};
use crate::values::is_random;
use crate::walk::{Part, Role, Walk};
use crate::{Kind, Scope, Scrubber, is_short_number, values};

/// The shortest secret that is learned. A shorter one is replaced only in the field that named it.
const MIN_SECRET_CHARS: usize = 6;
/// The shortest personal detail that is learned, which is the length of a postal code.
const MIN_DETAIL_CHARS: usize = 5;
const MIN_NAME_CHARS: usize = 2;
/// A cookie of this length counts as a secret. Shorter ones usually hold settings, such as a language.
const MIN_COOKIE_CHARS: usize = 12;

/// The secrets that every scrubber knows: those in Bulwark's environment, and those added since.
static OF_THE_PROCESS: LazyLock<RwLock<Arc<Known>>> = LazyLock::new(|| {
    let mut scrubber = Scrubber::knowing(Arc::default(), Scope::KnownSecrets, Marks::None);
    environment().for_each(|(name, value)| scrubber.learn_variable(&name, &value, false));
    RwLock::new(Arc::new(scrubber.learned))
});

/// Returns Bulwark's own environment variables, skipping those that are not Unicode.
pub fn environment() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
}

pub(super) fn of_the_process() -> Arc<Known> {
    OF_THE_PROCESS.read().unwrap_or_else(PoisonError::into_inner).clone()
}

fn teach_the_process(teach: impl FnOnce(&mut Scrubber)) {
    let mut known = OF_THE_PROCESS.write().unwrap_or_else(PoisonError::into_inner);
    let mut scrubber = Scrubber::knowing(Arc::default(), Scope::KnownSecrets, Marks::None);
    scrubber.learned = Known::clone(&known);
    teach(&mut scrubber);
    *known = Arc::new(scrubber.learned);
}

/// Makes the secrets among an agent's variables known to every later scrubber of this process.
pub fn remember_variables<'a>(variables: impl IntoIterator<Item = &'a (String, String)>) {
    teach_the_process(|scrubber| {
        variables.into_iter().for_each(|(name, value)| scrubber.learn_variable(name, value, true))
    });
}

/// Makes a key known to every later scrubber of this process.
pub fn remember_secret(value: &str) {
    if !of_the_process().has(value) {
        teach_the_process(|scrubber| scrubber.learn_secret(value));
    }
}

/// Whether a cookie's value is a secret.
pub(super) fn is_secret_cookie(name: &str, value: &str) -> bool {
    let kind = Name::new(name).kind_of(value, Context::at(Origin::Outer));
    value.len() >= MIN_COOKIE_CHARS || kind == Some(Kind::Secret) || name.to_lowercase().ends_with("sid")
}

impl Scrubber {
    /// Exempts a value from scrubbing, or all addresses at a domain given as `@DOMAIN`. Call before learning.
    pub fn keep(&mut self, value: &str) {
        self.kept.insert(value.into());
    }

    pub(super) fn is_kept(&self, value: &str) -> bool {
        let is_of_kept_domain =
            |at: usize| self.kept.iter().any(|kept| kept.eq_ignore_ascii_case(&value[at..]));
        self.kept.contains(value)
            || (!value.contains([' ', ',']) && value.rfind('@').is_some_and(is_of_kept_domain))
    }

    /// Exempts the agent's source words from being learned as names, so that its prompts still match.
    pub fn know_source(&mut self, source: &str) {
        let words =
            source.split(|c: char| !c.is_alphanumeric()).filter(|word| word.starts_with(char::is_uppercase));
        self.source_words.extend(words.map(String::from));
    }

    /// Learns a value that the user asked to have scrubbed.
    pub fn learn_personal(&mut self, value: &str) {
        if value.is_empty() {
            return;
        }
        self.learned.add(Kind::Detail, value);
        self.learned.add_spelling(value.to_uppercase(), Kind::Detail, value, Case::Upper);
        self.learned.add_spelling(value.to_lowercase(), Kind::Detail, value, Case::Lower);
        if value.split(' ').all(values::is_capitalised) {
            self.learn_name(value);
        }
    }

    pub fn learn_secret(&mut self, value: &str) {
        self.learn(Kind::Secret, values::credential(value));
    }

    fn learn(&mut self, kind: Kind, value: &str) {
        let shortest = if kind == Kind::Detail { MIN_DETAIL_CHARS } else { MIN_SECRET_CHARS };
        match kind {
            _ if is_stand_in(value) || self.is_kept(value) || values::is_placeholder(value) => {}
            // Email addresses and card numbers are found by pattern, so they need not be learned.
            Kind::Email | Kind::Card if !crate::shapes::personal(value).is_empty() => {}
            Kind::Name => self.learn_name(value),
            // Skip plain words, or an agent could hide any word in a report by calling it a password.
            _ if self.scope == Scope::Secrets && values::is_word(value) => {}
            // The watchdog quotes values in lower case.
            _ if self.scope == Scope::Secrets && value.len() >= shortest => {
                self.learned.add(kind, value);
                self.learned.add_spelling(value.to_lowercase(), kind, value, Case::Same);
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
            self.learned.add(Kind::Name, name);
            self.learned.add_spelling(name.to_uppercase(), Kind::Name, name, Case::Upper);
            self.learned.add_spelling(name.to_lowercase(), Kind::Name, name, Case::Lower);
        }
        for word in words {
            let is_telling = word.chars().count() >= MIN_NAME_CHARS
                && word.starts_with(|first: char| first.is_alphabetic() && !first.is_lowercase())
                && !(values::is_common_word(word) || self.source_words.contains(word));
            if is_telling {
                self.learned.add(Kind::Name, word);
            }
            if is_telling
                && word.chars().count() > MIN_NAME_CHARS
                && !self.source_words.contains(&word.to_uppercase())
            {
                self.learned.add_spelling(word.to_uppercase(), Kind::Name, word, Case::Upper);
            }
        }
    }

    /// Runs `walk`, and learns each sensitive value that it visits.
    fn learn_from(&mut self, walk: impl FnOnce(&mut Walk)) {
        let (scope, mut found, mut plain_numbers) = (self.scope.max(Scope::Secrets), Vec::new(), Vec::new());
        let mut visit = |Part { text, role, name }: Part| {
            match role {
                Role::Text | Role::Number if is_short_number(text) && Name::new(name).is_identifier() => {
                    plain_numbers.push(text.to_owned());
                }
                Role::Text if Name::new(name).is_identifier() && !text.contains(' ') => {
                    found.extend(
                        crate::shapes::secrets(text)
                            .into_iter()
                            .map(|(span, kind)| (kind, text[span].into())),
                    );
                }
                Role::Named(kind) => found.push((kind, text.to_owned())),
                Role::Text => {
                    found.extend(scope.shapes(text).into_iter().map(|(span, kind)| (kind, text[span].into())))
                }
                _ => {}
            }
            Vec::new()
        };
        walk(&mut Walk { visit: &mut visit, takes: &|kind| scope.takes_by_name(kind) });
        self.plain_numbers.extend(plain_numbers);
        found.into_iter().for_each(|(kind, value)| self.learn(kind, &value));
    }

    /// Learns from a task, or any other text.
    pub fn learn_text(&mut self, text: &str) {
        self.learn_from(|walk| drop(walk.text(text, "")));
    }

    /// Learns the secrets in a variable. An agent's random value counts, unless it is named as an id or such.
    fn learn_variable(&mut self, name: &str, value: &str, is_the_agents: bool) {
        let (words, value) = (Name::new(name), value.trim());
        let is_named = words.kind_of(value, Context::at(Origin::Variable)) == Some(Kind::Secret);
        let is_path =
            value.starts_with(['/', '.', '~']) && (!is_random(value) || std::path::Path::new(value).exists());
        match url::Url::parse(value).ok().filter(|_| values::is_url(value)) {
            _ if is_path || value.len() < MIN_SECRET_CHARS => {}
            Some(url) => self.learn_url(&url, is_named || words.has("webhook"), is_the_agents),
            None if value.starts_with('{') && value.contains('"') => {
                self.learn_from(|walk| drop(walk.text(value, name)))
            }
            None if is_named || (is_the_agents && is_random(value) && !words.is_descriptive()) => {
                self.learn_secret(value);
                // One variable may hold several keys, or a user name and a key.
                value
                    .split([',', ':', ';'])
                    .filter(|part| is_random(part))
                    .for_each(|part| self.learn(Kind::Secret, part));
            }
            None if is_the_agents => self.learn_text(value),
            None => {}
        }
    }

    /// Learns only the secret parts of a URL, so that the scrubbed value is still a URL.
    fn learn_url(&mut self, url: &url::Url, is_secret: bool, is_the_agents: bool) {
        let parts = url.path().split('/').chain([url.username()]).filter(|part| match is_secret {
            true => !values::is_readable(part) && !values::is_digits(part),
            false => is_the_agents && is_random(part),
        });
        for part in parts.chain(url.password()) {
            self.learn(Kind::Secret, &percent_decode_str(part).decode_utf8_lossy());
        }
        self.learn_text(&format!("?{}", url.query().unwrap_or_default()));
    }

    pub fn learn_request(&mut self, request: &Request) {
        request.headers.fields().iter().for_each(|(name, value)| self.learn_request_header(name, value));
        self.learn_text(&request.path);
        self.learn_from(|walk| drop(walk.body(&request.headers, &request.body)));
    }

    pub(super) fn learn_request_header(&mut self, name: &str, value: &str) {
        // A service may take its key in a header of any name.
        let is_telling = is_random(value) && !values::is_prefixed_id(value) && !value.contains([';', ',']);
        if is_telling && !Name::new(name).is_descriptive() && !bulwark_protocols::is_key_header(name) {
            self.learn(Kind::Secret, value);
        }
        self.learn_header(name, value);
    }

    /// Learns from the headers and the body of a response.
    pub fn learn_message(&mut self, headers: &Headers, body: &[u8]) {
        headers.fields().iter().for_each(|(name, value)| self.learn_header(name, value));
        self.learn_from(|walk| drop(walk.body(headers, body)));
    }

    fn learn_header(&mut self, name: &str, value: &str) {
        if name == "cookie" || name == "set-cookie" {
            let cookies = value.split(';').take(if name == "cookie" { usize::MAX } else { 1 });
            let cookies = cookies.filter_map(|cookie| cookie.trim().split_once('='));
            for (_, value) in cookies.filter(|(name, value)| is_secret_cookie(name, value)) {
                self.learn(Kind::Secret, value.trim_matches('"'));
                self.learn(Kind::Secret, &percent_decode_str(value).decode_utf8_lossy());
            }
            return;
        }
        self.learn_from(|walk| drop(walk.named(value, name, Context::at(Origin::Outer))));
        if crate::names_a_secret(name) {
            // A scheme may have any name, and may list several values, as OAuth 1 and AWS do.
            let parts = value.split([' ', ',', '=', '"']).filter(|part| is_random(part) && *part != value);
            let whole = value.split_once(' ').map(|(_, rest)| rest).filter(|rest| !rest.contains(' '));
            parts.chain(whole).for_each(|part| self.learn(Kind::Secret, part));
        }
        let basic = value.strip_prefix("Basic ").and_then(|pair| BASE64_STANDARD.decode(pair).ok());
        if let Some((user, password)) =
            basic.as_deref().and_then(|pair| str::from_utf8(pair).ok()?.split_once(':'))
        {
            // Some services take the key as the user name.
            self.learn(Kind::Secret, if password.len() < MIN_SECRET_CHARS { user } else { password });
        }
    }
}
