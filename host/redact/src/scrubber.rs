//! Finds the sensitive values in each part of a text or a message, and replaces them with stand-ins.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use bulwark_common::http::{Head, Headers, Request};
use serde_json::Value;

use crate::edits::{TextEdit, apply_edits, without_overlaps};
use crate::kinds::ScrubScope;
use crate::kinds::SensitiveKind::{self, *};
use crate::known::{KnownValue, KnownValues, Spelling};
use crate::names::{FieldName, is_secret_cookie};
use crate::stand_ins::{Marks, SECRET_STAND_IN, StandIns};
use crate::values::is_short_number;
use crate::walk::{PartRole, TextPart, Walker};
use crate::{patterns, stand_ins, values};

pub struct Scrubber {
    pub(crate) scope: ScrubScope,
    process_secrets: Arc<KnownValues>,
    pub(crate) learned: KnownValues,
    /// Values that the user wants left as they are.
    pub(crate) kept: BTreeSet<String>,
    /// The capitalised words of the agent's source.
    pub(crate) source_words: BTreeSet<String>,
    /// The short numbers that a field named as ids. They are kept, even if one equals a known postal code.
    pub(crate) short_ids: BTreeSet<String>,
    stand_ins: RefCell<StandIns>,
}

/// A value found in a text. A `kind` of `None` marks an existing stand-in, which is left unchanged.
struct Found<'a> {
    span: Range<usize>,
    kind: Option<SensitiveKind>,
    value: &'a str,
    spelling: Spelling,
}

impl<'a> Found<'a> {
    fn known((span, known): (Range<usize>, &'a KnownValue)) -> Self {
        Self { span, kind: Some(known.kind), value: &known.value, spelling: known.spelling }
    }

    fn at(text: &'a str, span: Range<usize>, kind: Option<SensitiveKind>) -> Self {
        Self { value: &text[span.clone()], span, kind, spelling: Spelling::Same }
    }
}

impl Scrubber {
    pub(crate) fn with_known(process_secrets: Arc<KnownValues>, scope: ScrubScope, marks: Marks) -> Self {
        let (learned, kept, source_words, short_ids) = Default::default();
        let stand_ins = RefCell::new(StandIns::new(marks));
        Self { scope, process_secrets, learned, kept, source_words, short_ids, stand_ins }
    }

    pub(crate) fn is_kept(&self, value: &str) -> bool {
        let domain = value.rfind('@').filter(|_| !value.contains([' ', ','])).map(|at| &value[at..]);
        self.kept.contains(value)
            || domain.is_some_and(|domain| self.kept.iter().any(|kept| kept.eq_ignore_ascii_case(domain)))
    }

    pub(crate) fn may_find_known_in(&self, text: &str) -> bool {
        self.process_secrets.may_be_in(text) || self.learned.may_be_in(text)
    }

    /// Whether a known value of this kind is replaced where it was found in a part.
    fn replaces_known(&self, part: TextPart, found: &str, kind: SensitiveKind) -> bool {
        let TextPart { text, name, role } = part;
        let is_syntax = |c: char| !c.is_alphanumeric() && !"-_".contains(c);
        match role {
            PartRole::Whole => kind == Secret && found.contains(is_syntax),
            PartRole::Binary => kind == Secret,
            PartRole::Key => !values::is_word(found) || (kind == Name && !values::is_also_a_word(found)),
            PartRole::Number => found == text && !is_short_number(found),
            _ if is_short_number(found) => {
                !FieldName::new(name).is_quantity() && !self.short_ids.contains(found)
            }
            _ => !(kind == Name && found == text && FieldName::new(name).is_category()),
        }
    }

    /// Finds the known values, pattern matches and existing stand-ins in a part. They may overlap.
    fn find_matches<'a>(&'a self, scope: ScrubScope, part: TextPart<'a>) -> Vec<Found<'a>> {
        let TextPart { text, name, role } = part;
        let mut known = Vec::new();
        for values in [&*self.process_secrets, &self.learned] {
            known.extend(values.find(text));
            if scope <= ScrubScope::Secrets && role == PartRole::Text {
                known.extend(values.find_truncated(text));
            }
        }
        known.retain(|(span, entry)| {
            (scope >= ScrubScope::ValuesAndPatterns || entry.kind.is_secret())
                && self.replaces_known(part, &text[span.clone()], entry.kind)
        });
        let mut matches: Vec<_> = known.into_iter().map(Found::known).collect();
        if !matches!(role, PartRole::Whole | PartRole::Binary) {
            for (span, kind) in patterns::find(scope, text) {
                let is_id = || matches!(kind, Card | PersonalDetail) && FieldName::new(name).is_identifier();
                let counts = if span.len() == text.len() { !is_id() } else { role != PartRole::Number };
                if counts {
                    matches.push(Found::at(text, span, Some(kind)));
                }
            }
        }
        if !matches.is_empty() || role == PartRole::Named(PersonalDetail) {
            matches.splice(..0, stand_ins::spans(text).map(|span| Found::at(text, span, None)));
        }
        matches
    }

    /// Finds what to replace in a field whose name marks it as sensitive.
    fn find_named<'a>(
        &'a self,
        scope: ScrubScope,
        part: TextPart<'a>,
        kind: SensitiveKind,
    ) -> Vec<Found<'a>> {
        let whole = 0..part.text.len();
        // If an agent joins a street and a postal code, the result must equal their joined stand-ins.
        if kind == PersonalDetail {
            let others = self.find_matches(scope, part).into_iter().filter(|other| other.span != whole);
            let others = without_overlaps(others.collect(), |other| &other.span);
            let removals = others.iter().map(|other| (other.span.clone(), String::new())).collect();
            if !others.is_empty() && !values::has_digit(&apply_edits(part.text, removals)) {
                return others;
            }
        }
        // A value has one stand-in, even if two fields name it differently.
        let known = self.learned.find(part.text).into_iter().find(|(span, _)| *span == whole);
        let known = known.filter(|_| !matches!(kind, Number | SecretNumber | BirthDayOrMonth));
        vec![known.map_or(Found::at(part.text, whole, Some(kind)), Found::known)]
    }

    fn edits(&self, scope: ScrubScope, part: TextPart) -> Vec<TextEdit> {
        let matches = match part.role {
            PartRole::Named(kind) if scope.scrubs_by_name(kind) => self.find_named(scope, part, kind),
            _ => without_overlaps(self.find_matches(scope, part), |found| &found.span),
        };
        let edit = |Found { span, kind, value, spelling }: Found| {
            let spelled = &part.text[span.clone()];
            let kind = match kind.filter(|_| !self.is_kept(value) && !self.is_kept(spelled))? {
                kind @ (Card | BirthDayOrMonth) => kind,
                _ if part.role == PartRole::Number => Number,
                kind => kind,
            };
            let stand_in = spelling.apply(&self.stand_ins.borrow_mut().for_value(kind, value));
            (stand_in != spelled).then_some((span, stand_in))
        };
        matches.into_iter().filter_map(edit).collect()
    }

    fn walk<T>(&self, scope: ScrubScope, walk: impl FnOnce(&mut Walker) -> T) -> T {
        walk(&mut Walker { visit: &mut |part| self.edits(scope, part), scope })
    }

    /// Scrubs any text: prose, JSON, a URL, code or a table.
    pub fn text(&self, text: &str) -> String {
        apply_edits(text, self.walk(self.scope, |walk| walk.text(text, "")))
    }

    /// Scrubs the value of a header, a flag or a variable, taking its name into account.
    pub fn named_value(&self, name: &str, value: &str) -> String {
        apply_edits(value, self.walk(self.scope, |walk| walk.parameter(value, name)))
    }

    pub fn json(&self, document: &mut Value) {
        self.json_in_scope(self.scope, document);
    }

    pub fn known_secrets_in_json(&self, document: &mut Value) {
        self.json_in_scope(ScrubScope::KnownSecrets, document);
    }

    fn json_in_scope(&self, scope: ScrubScope, document: &mut Value) {
        let text = document.to_string();
        let edits = self.walk(scope, |walk| walk.text(&text, ""));
        if !edits.is_empty() {
            // Replacing a secret that spans two strings breaks the JSON, so the whole document is hidden.
            *document = serde_json::from_str(&apply_edits(&text, edits)).unwrap_or(SECRET_STAND_IN.into());
        }
    }

    pub fn body(&self, headers: &Headers, body: &[u8]) -> Vec<u8> {
        self.walk(self.scope, |walk| walk.body(headers, body))
    }

    /// Scrubs a model's answer, without replacing any value for its field name alone. The model copied such a
    /// value from the request, and it can be restored for the agent only if it was replaced there too.
    pub fn model_answer(&self, headers: &Headers, body: &[u8]) -> Vec<u8> {
        self.walk(ScrubScope::ValuesAndPatterns, |walk| walk.body(headers, body))
    }

    /// Returns the body without the secrets learned so far, or `None` if it holds none.
    pub fn known_secrets_in_body(&self, body: &[u8]) -> Option<Vec<u8>> {
        let scrub = || self.walk(ScrubScope::KnownSecrets, |walk| walk.body(&Headers::default(), body));
        self.may_find_known_in(&String::from_utf8_lossy(body)).then(scrub).filter(|scrubbed| scrubbed != body)
    }

    /// Scrubs a request. Only its content type header is kept, since no other is ever stored or matched.
    pub fn request(&self, request: &Request) -> Request {
        Request {
            method: request.method.clone(),
            path: self.text(&request.path),
            headers: request.headers.get("content-type").map(Headers::content_type).unwrap_or_default(),
            body: self.body(&request.headers, &request.body).into(),
        }
    }

    /// Scrubs a `Set-Cookie` value. Its domain, expiry and `Secure` go, so that any later trial accepts it.
    fn set_cookie(&self, header: &str) -> String {
        let mut parts = header.split(';').map(str::trim);
        let (name, value) = parts.next().and_then(|pair| pair.split_once('=')).unwrap_or_default();
        let value = match value.trim_matches('"') {
            secret if is_secret_cookie(name, secret) && !self.is_kept(secret) => {
                self.stand_ins.borrow_mut().for_value(Secret, secret)
            }
            setting => self.text(setting),
        };
        let is_deleted = value.is_empty() || parts.any(|part| part.eq_ignore_ascii_case("max-age=0"));
        format!("{name}={value}; Path=/{}", if is_deleted { "; Max-Age=0" } else { "" })
    }

    pub fn headers(&self, headers: &Headers) -> Headers {
        headers.map(|name, value| match name {
            "set-cookie" => self.set_cookie(value),
            "cookie" => self.text(value),
            _ => self.named_value(name, value),
        })
    }

    pub fn head(&self, head: &Head) -> Head {
        Head { status: head.status, headers: self.headers(&head.headers) }
    }

    /// Replaces each stand-in that this scrubber issued with its original value, in a JSON text's strings.
    pub fn restore_originals(&self, json: &str) -> String {
        let originals = &self.stand_ins.borrow().originals;
        let restore = |span: Range<usize>| {
            let quoted = Value::from(originals.get(&json[span.clone()])?.as_str()).to_string();
            Some((span, quoted[1..quoted.len() - 1].to_owned()))
        };
        apply_edits(json, stand_ins::spans(json).filter_map(restore).collect())
    }
}
