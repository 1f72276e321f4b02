//! Learns secrets and personal data from the headers, fields and variables that name them.

use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulwark_common::http::{Headers, Request};
use percent_encoding::percent_decode_str;

use crate::known::{KnownValues, Spelling};
use crate::names::{FieldContext, FieldName, NameLocation};
use crate::stand_ins::{Marks, is_stand_in};
use crate::values::is_random;
use crate::walk::{PartRole, TextPart, Walker};
use crate::{ScrubScope, Scrubber, SensitiveKind, is_short_number, values};

/// The shortest secret that is learned. A shorter one is replaced only in the field that named it.
const MIN_SECRET_CHARS: usize = 6;
/// The shortest personal detail that is learned, which is the length of a postal code.
const MIN_DETAIL_CHARS: usize = 5;
const MIN_NAME_CHARS: usize = 2;
/// A cookie of this length counts as a secret. Shorter ones usually hold settings, such as a language.
const MIN_COOKIE_CHARS: usize = 12;

/// The secrets that every scrubber knows: those in Bulwark's environment, and those added since.
static PROCESS_SECRETS: LazyLock<RwLock<Arc<KnownValues>>> = LazyLock::new(|| {
    let mut scrubber = Scrubber::with_known(Arc::default(), ScrubScope::KnownSecrets, Marks::None);
    process_environment().for_each(|(name, value)| scrubber.learn_variable(&name, &value, false));
    RwLock::new(Arc::new(scrubber.learned))
});

/// Returns Bulwark's own environment variables, skipping those that are not Unicode.
pub fn process_environment() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
}

pub(super) fn process_secrets() -> Arc<KnownValues> {
    PROCESS_SECRETS.read().unwrap_or_else(PoisonError::into_inner).clone()
}

fn update_process_secrets(update: impl FnOnce(&mut Scrubber)) {
    let mut known = PROCESS_SECRETS.write().unwrap_or_else(PoisonError::into_inner);
    let mut scrubber = Scrubber::with_known(Arc::default(), ScrubScope::KnownSecrets, Marks::None);
    scrubber.learned = KnownValues::clone(&known);
    update(&mut scrubber);
    *known = Arc::new(scrubber.learned);
}

/// Makes the secrets among an agent's variables known to every later scrubber of this process.
pub fn remember_variables<'a>(variables: impl IntoIterator<Item = &'a (String, String)>) {
    update_process_secrets(|scrubber| {
        variables.into_iter().for_each(|(name, value)| scrubber.learn_variable(name, value, true))
    });
}

/// Makes a key known to every later scrubber of this process.
pub fn remember_secret(value: &str) {
    if !process_secrets().has(value) {
        update_process_secrets(|scrubber| scrubber.learn_secret(value));
    }
}

/// Whether a cookie's value is a secret.
pub(super) fn is_secret_cookie(name: &str, value: &str) -> bool {
    let kind = FieldName::new(name).kind_of(value, FieldContext::at(NameLocation::Parameter));
    value.len() >= MIN_COOKIE_CHARS
        || kind == Some(SensitiveKind::Secret)
        || name.to_lowercase().ends_with("sid")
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
        self.learned.add(SensitiveKind::PersonalDetail, value);
        self.learned.add_spelling(
            value.to_uppercase(),
            SensitiveKind::PersonalDetail,
            value,
            Spelling::Upper,
        );
        self.learned.add_spelling(
            value.to_lowercase(),
            SensitiveKind::PersonalDetail,
            value,
            Spelling::Lower,
        );
        if value.split(' ').all(values::is_capitalised) {
            self.learn_name(value);
        }
    }

    pub fn learn_secret(&mut self, value: &str) {
        self.learn(SensitiveKind::Secret, values::without_auth_scheme(value));
    }

    fn learn(&mut self, kind: SensitiveKind, value: &str) {
        let shortest =
            if kind == SensitiveKind::PersonalDetail { MIN_DETAIL_CHARS } else { MIN_SECRET_CHARS };
        match kind {
            _ if is_stand_in(value) || self.is_kept(value) || values::is_placeholder(value) => {}
            // Email addresses and card numbers are found by pattern, so they need not be learned.
            SensitiveKind::Email | SensitiveKind::Card
                if !crate::patterns::find_personal_data(value).is_empty() => {}
            SensitiveKind::Name => self.learn_name(value),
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
            self.learned.add(SensitiveKind::Name, name);
            self.learned.add_spelling(name.to_uppercase(), SensitiveKind::Name, name, Spelling::Upper);
            self.learned.add_spelling(name.to_lowercase(), SensitiveKind::Name, name, Spelling::Lower);
        }
        for word in words {
            let is_distinctive = word.chars().count() >= MIN_NAME_CHARS
                && word.starts_with(|first: char| first.is_alphabetic() && !first.is_lowercase())
                && !(values::is_common_word(word) || self.source_words.contains(word));
            if is_distinctive {
                self.learned.add(SensitiveKind::Name, word);
            }
            if is_distinctive
                && word.chars().count() > MIN_NAME_CHARS
                && !self.source_words.contains(&word.to_uppercase())
            {
                self.learned.add_spelling(word.to_uppercase(), SensitiveKind::Name, word, Spelling::Upper);
            }
        }
    }

    /// Runs `walk`, and learns each sensitive value that it visits.
    fn learn_from(&mut self, walk: impl FnOnce(&mut Walker)) {
        let (scope, mut found, mut plain_numbers) =
            (self.scope.max(ScrubScope::Secrets), Vec::new(), Vec::new());
        let mut visit = |TextPart { text, role, name }: TextPart| {
            match role {
                PartRole::Text | PartRole::Number
                    if is_short_number(text) && FieldName::new(name).is_identifier() =>
                {
                    plain_numbers.push(text.to_owned());
                }
                PartRole::Text if FieldName::new(name).is_identifier() && !text.contains(' ') => {
                    found.extend(
                        crate::patterns::find_secrets(text)
                            .into_iter()
                            .map(|(span, kind)| (kind, text[span].into())),
                    );
                }
                PartRole::Named(kind) => found.push((kind, text.to_owned())),
                PartRole::Text => found.extend(
                    scope.find_patterns(text).into_iter().map(|(span, kind)| (kind, text[span].into())),
                ),
                _ => {}
            }
            Vec::new()
        };
        walk(&mut Walker { visit: &mut visit, scrubs_by_name: &|kind| scope.scrubs_by_name(kind) });
        self.short_ids.extend(plain_numbers);
        found.into_iter().for_each(|(kind, value)| self.learn(kind, &value));
    }

    /// Learns from a task, or any other text.
    pub fn learn_text(&mut self, text: &str) {
        self.learn_from(|walk| drop(walk.text(text, "")));
    }

    /// Learns the secrets in a variable. An agent's random value counts, unless it is named as an id or such.
    fn learn_variable(&mut self, name: &str, value: &str, is_agent_variable: bool) {
        let (words, value) = (FieldName::new(name), value.trim());
        let is_named =
            words.kind_of(value, FieldContext::at(NameLocation::Variable)) == Some(SensitiveKind::Secret);
        let is_path =
            value.starts_with(['/', '.', '~']) && (!is_random(value) || std::path::Path::new(value).exists());
        match url::Url::parse(value).ok().filter(|_| values::is_url(value)) {
            _ if is_path || value.len() < MIN_SECRET_CHARS => {}
            Some(url) => self.learn_url(&url, is_named || words.has("webhook"), is_agent_variable),
            None if value.starts_with('{') && value.contains('"') => {
                self.learn_from(|walk| drop(walk.text(value, name)))
            }
            None if is_named || (is_agent_variable && is_random(value) && !words.is_descriptive()) => {
                self.learn_secret(value);
                // One variable may hold several keys, or a user name and a key.
                value
                    .split([',', ':', ';'])
                    .filter(|part| is_random(part))
                    .for_each(|part| self.learn(SensitiveKind::Secret, part));
            }
            None if is_agent_variable => self.learn_text(value),
            None => {}
        }
    }

    /// Learns only the secret parts of a URL, so that the scrubbed value is still a URL.
    fn learn_url(&mut self, url: &url::Url, is_secret: bool, is_agent_variable: bool) {
        let parts = url.path().split('/').chain([url.username()]).filter(|part| match is_secret {
            true => !values::is_readable(part) && !values::is_digits(part),
            false => is_agent_variable && is_random(part),
        });
        for part in parts.chain(url.password()) {
            self.learn(SensitiveKind::Secret, &percent_decode_str(part).decode_utf8_lossy());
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
        let is_distinctive =
            is_random(value) && !values::is_prefixed_id(value) && !value.contains([';', ',']);
        if is_distinctive && !FieldName::new(name).is_descriptive() && !bulwark_protocols::is_key_header(name)
        {
            self.learn(SensitiveKind::Secret, value);
        }
        self.learn_header(name, value);
    }

    /// Learns from the headers and the body of a response.
    pub fn learn_response(&mut self, headers: &Headers, body: &[u8]) {
        headers.fields().iter().for_each(|(name, value)| self.learn_header(name, value));
        self.learn_from(|walk| drop(walk.body(headers, body)));
    }

    fn learn_header(&mut self, name: &str, value: &str) {
        if name == "cookie" || name == "set-cookie" {
            let cookies = value.split(';').take(if name == "cookie" { usize::MAX } else { 1 });
            let cookies = cookies.filter_map(|cookie| cookie.trim().split_once('='));
            for (_, value) in cookies.filter(|(name, value)| is_secret_cookie(name, value)) {
                self.learn(SensitiveKind::Secret, value.trim_matches('"'));
                self.learn(SensitiveKind::Secret, &percent_decode_str(value).decode_utf8_lossy());
            }
            return;
        }
        self.learn_from(|walk| {
            drop(walk.named_value(value, name, FieldContext::at(NameLocation::Parameter)))
        });
        if crate::is_secret_name(name) {
            // A scheme may have any name, and may list several values, as OAuth 1 and AWS do.
            let parts = value.split([' ', ',', '=', '"']).filter(|part| is_random(part) && *part != value);
            let whole = value.split_once(' ').map(|(_, rest)| rest).filter(|rest| !rest.contains(' '));
            parts.chain(whole).for_each(|part| self.learn(SensitiveKind::Secret, part));
        }
        let basic = value.strip_prefix("Basic ").and_then(|pair| BASE64_STANDARD.decode(pair).ok());
        if let Some((user, password)) =
            basic.as_deref().and_then(|pair| str::from_utf8(pair).ok()?.split_once(':'))
        {
            // Some services take the key as the user name.
            self.learn(
                SensitiveKind::Secret,
                if password.len() < MIN_SECRET_CHARS { user } else { password },
            );
        }
    }
}
