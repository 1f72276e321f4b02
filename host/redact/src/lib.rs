//! Removes secrets and personal data from anything that is about to be stored, shown or sent.
//!
//! A [`Scrubber`] knows the process's secrets, and learns more values from the fields that name them. It
//! replaces those everywhere, as well as any value whose field name or pattern marks it as sensitive.

mod bodies;
mod containers;
mod encoded;
mod json;
mod known;
mod learn;
mod leftovers;
mod names;
mod patterns;
mod stand_ins;
mod streams;
mod trial;
mod values;
mod walk;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use bulwark_common::http::{Head, Headers, Request};
use serde_json::Value;

use self::known::{KnownValues, Spelling};
pub use self::learn::{process_environment, remember_secret, remember_variables};
pub use self::leftovers::{Leftover, LeftoverFinder, LeftoverKind};
pub use self::names::is_secret_name;
use self::names::{FieldContext, FieldName, NameLocation};
use self::stand_ins::{Marks, StandIns};
pub use self::stand_ins::{SECRET_STAND_IN, marked_stand_ins_in, stand_ins_in, without_marks};
pub use self::trial::without_earlier_secrets;
use self::walk::{PartRole, TextPart, Walker};

/// The fewest digits that make a known number unique. A shorter one is kept in a field that holds an amount.
const MIN_UNIQUE_DIGITS: usize = 7;

/// A span of text and its replacement.
type TextEdit = (Range<usize>, String);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SensitiveKind {
    Secret,
    /// A PIN or similar secret that is a JSON number.
    SecretNumber,
    Email,
    Phone,
    Card,
    Name,
    BirthDate,
    /// The day or month of a birth date given in parts. The year is kept, so that an age is still right.
    BirthDayOrMonth,
    /// An address, or a number that identifies a person.
    PersonalDetail,
    /// Personal data that is a JSON number.
    Number,
}

impl SensitiveKind {
    fn is_secret(self) -> bool {
        matches!(self, Self::Secret | Self::SecretNumber)
    }
}

/// How much is scrubbed, from the narrowest scope to the widest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ScrubScope {
    /// Only the secrets that are known by value. This cannot garble text that Bulwark wrote.
    KnownSecrets,
    /// Known secrets, and those recognised by their field name or pattern.
    Secrets,
    /// Secrets and personal data that are known by value or match a pattern. Field names are ignored.
    ValuesAndPatterns,
    Everything,
}

impl ScrubScope {
    fn scrubs_by_name(self, kind: SensitiveKind) -> bool {
        self == Self::Everything || (self == Self::Secrets && kind.is_secret())
    }

    fn find_patterns(self, text: &str) -> Vec<patterns::PatternMatch> {
        let mut found = if self >= Self::Secrets { patterns::find_secrets(text) } else { Vec::new() };
        if self >= Self::ValuesAndPatterns {
            found.extend(patterns::find_personal_data(text));
        }
        if self.scrubs_by_name(SensitiveKind::Secret) {
            found.extend(
                patterns::find_labelled(text).into_iter().filter(|(_, kind)| self.scrubs_by_name(*kind)),
            );
        }
        found
    }
}

pub struct Scrubber {
    scope: ScrubScope,
    process_secrets: Arc<KnownValues>,
    learned: KnownValues,
    /// Values that the user wants left as they are.
    kept: BTreeSet<String>,
    /// The capitalised words of the agent's source.
    source_words: BTreeSet<String>,
    /// The short numbers that a field named as ids. They are kept, even if one equals a known postal code.
    short_ids: BTreeSet<String>,
    stand_ins: RefCell<StandIns>,
}

/// A value found in a text. A `kind` of `None` marks an existing stand-in, which is left unchanged.
struct SensitiveMatch<'a> {
    span: Range<usize>,
    kind: Option<SensitiveKind>,
    value: &'a str,
    case: Spelling,
}

fn is_short_number(text: &str) -> bool {
    text.len() < MIN_UNIQUE_DIGITS && values::is_digits(text)
}

fn apply_edits(text: &str, edits: Vec<TextEdit>) -> String {
    let (mut edited, mut done) = (String::new(), 0);
    for (span, replacement) in edits {
        edited.extend([&text[done..span.start], &replacement]);
        done = span.end;
    }
    edited + &text[done..]
}

/// Sorts the items by position and removes overlaps, keeping the earliest and then the longest.
fn without_overlaps<T>(mut items: Vec<T>, span: impl Fn(&T) -> &Range<usize>) -> Vec<T> {
    items.sort_by_key(|item| (span(item).start, std::cmp::Reverse(span(item).end)));
    let mut done = 0;
    items.retain(|item| {
        let is_free = span(item).start >= done;
        if is_free {
            done = span(item).end;
        }
        is_free
    });
    items
}

/// Returns `text` with all secrets replaced. Use it on what an agent, a service or a program wrote.
pub fn without_secrets(text: &str) -> String {
    let mut scrubber = Scrubber::new(ScrubScope::Secrets, Marks::None);
    scrubber.learn_text(text);
    scrubber.text(text)
}

/// Replaces all secrets in a JSON document, in place.
pub fn hide_secrets(document: &mut Value) {
    let mut scrubber = Scrubber::new(ScrubScope::Secrets, Marks::None);
    scrubber.learn_text(&document.to_string());
    scrubber.json(document);
}

/// Replaces the secrets that the process knows by value. All that Bulwark prints, saves or sends passes here.
pub fn without_known_secrets(text: &str) -> String {
    let scrubber = Scrubber::new(ScrubScope::KnownSecrets, Marks::None);
    if scrubber.may_find_known_in(text) { scrubber.text(text) } else { text.into() }
}

impl Default for Scrubber {
    /// Creates a scrubber for recordings, which removes personal data as well as secrets.
    fn default() -> Self {
        Self::new(ScrubScope::Everything, Marks::Hashed)
    }
}

impl Scrubber {
    fn with_known(of_the_process: Arc<KnownValues>, scope: ScrubScope, marks: Marks) -> Self {
        let (learned, kept, source_words, plain_numbers) = Default::default();
        Self {
            scope,
            process_secrets: of_the_process,
            learned,
            kept,
            source_words,
            short_ids: plain_numbers,
            stand_ins: RefCell::new(StandIns::new(marks)),
        }
    }

    fn new(scope: ScrubScope, marks: Marks) -> Self {
        Self::with_known(learn::process_secrets(), scope, marks)
    }

    /// Creates a scrubber that removes only secrets, and gives different secrets different stand-ins.
    pub fn for_secrets() -> Self {
        Self::new(ScrubScope::Secrets, Marks::Counted)
    }

    /// Creates a scrubber that has learned from `request`. Requests that differ only in a key scrub the same.
    pub fn for_request(request: &Request) -> Self {
        let mut scrubber = Self::new(ScrubScope::Everything, Marks::Counted);
        scrubber.learn_request(request);
        scrubber
    }

    fn may_find_known_in(&self, text: &str) -> bool {
        self.process_secrets.may_be_in(text) || self.learned.may_be_in(text)
    }

    /// Finds the known values, pattern matches and existing stand-ins in a part. They may overlap.
    fn find_matches<'a>(
        &'a self,
        scope: ScrubScope,
        TextPart { text, name, role }: TextPart<'a>,
    ) -> Vec<SensitiveMatch<'a>> {
        let mut known = Vec::new();
        for values in [&*self.process_secrets, &self.learned] {
            known.extend(values.find(text));
            if scope <= ScrubScope::Secrets && role == PartRole::Text {
                known.extend(values.find_truncated(text));
            }
        }
        known.retain(|(span, entry)| {
            let found = &text[span.clone()];
            (scope >= ScrubScope::ValuesAndPatterns || entry.kind.is_secret())
                && match role {
                    PartRole::Whole => {
                        found.contains(|c: char| !c.is_alphanumeric() && !"-_".contains(c))
                            && entry.kind == SensitiveKind::Secret
                    }
                    PartRole::Binary => entry.kind == SensitiveKind::Secret,
                    PartRole::Key => {
                        !values::is_word(found)
                            || (entry.kind == SensitiveKind::Name && !values::is_also_a_word(found))
                    }
                    PartRole::Number => found == text && !is_short_number(found),
                    _ if is_short_number(found) => {
                        !FieldName::new(name).is_quantity() && !self.short_ids.contains(found)
                    }
                    _ => {
                        !(entry.kind == SensitiveKind::Name
                            && found == text
                            && FieldName::new(name).is_category())
                    }
                }
        });
        let known = known.into_iter().map(|(span, entry)| SensitiveMatch {
            span,
            kind: Some(entry.kind),
            value: &entry.value,
            case: entry.case,
        });
        let shapes = match role {
            PartRole::Whole | PartRole::Binary => Vec::new(),
            _ => scope.find_patterns(text),
        };
        let plain = |span: Range<usize>, kind| SensitiveMatch {
            value: &text[span.clone()],
            span,
            kind,
            case: Spelling::Same,
        };
        let shapes =
            shapes.into_iter().filter(|(span, _)| role != PartRole::Number || span.len() == text.len());
        let is_an_id = |(span, kind): &patterns::PatternMatch| {
            matches!(kind, SensitiveKind::Card | SensitiveKind::PersonalDetail)
                && span.len() == text.len()
                && FieldName::new(name).is_identifier()
        };
        let shapes = shapes.filter(|shape| !is_an_id(shape));
        let mut matches: Vec<_> = known.chain(shapes.map(|(span, kind)| plain(span, Some(kind)))).collect();
        if !matches.is_empty() || role == PartRole::Named(SensitiveKind::PersonalDetail) {
            matches.splice(..0, stand_ins::spans(text).map(|span| plain(span, None)));
        }
        matches
    }

    /// Finds what to replace in a field whose name marks it as sensitive.
    fn find_named_matches<'a>(
        &'a self,
        scope: ScrubScope,
        part: TextPart<'a>,
        kind: SensitiveKind,
    ) -> Vec<SensitiveMatch<'a>> {
        let whole = 0..part.text.len();
        let is_made_of_others = |others: &[SensitiveMatch]| {
            let rest = apply_edits(
                part.text,
                others.iter().map(|find| (find.span.clone(), String::new())).collect(),
            );
            !others.is_empty() && !values::has_digit(&rest)
        };
        // If an agent joins a street and a postal code, the result must equal their joined stand-ins.
        if kind == SensitiveKind::PersonalDetail {
            let others = self.find_matches(scope, part).into_iter().filter(|find| find.span != whole);
            let others = without_overlaps(others.collect(), |find| &find.span);
            if is_made_of_others(&others) {
                return others;
            }
        }
        // A value has one stand-in, even if two fields name it differently.
        let known = self.learned.find(part.text).into_iter().find(|(span, _)| *span == whole);
        let is_number = matches!(
            kind,
            SensitiveKind::Number | SensitiveKind::SecretNumber | SensitiveKind::BirthDayOrMonth
        );
        vec![match known.filter(|_| !is_number) {
            Some((span, entry)) => {
                SensitiveMatch { span, kind: Some(entry.kind), value: &entry.value, case: entry.case }
            }
            None => SensitiveMatch { span: whole, kind: Some(kind), value: part.text, case: Spelling::Same },
        }]
    }

    fn edits(&self, scope: ScrubScope, part: TextPart) -> Vec<TextEdit> {
        let matches = match part.role {
            PartRole::Named(kind) if scope.scrubs_by_name(kind) => self.find_named_matches(scope, part, kind),
            _ => without_overlaps(self.find_matches(scope, part), |find| &find.span),
        };
        let edit = |SensitiveMatch { span, kind, value, case }: SensitiveMatch| {
            let spelled = &part.text[span.clone()];
            let kind = match kind.filter(|_| !self.is_kept(value) && !self.is_kept(spelled))? {
                kind @ (SensitiveKind::Card | SensitiveKind::BirthDayOrMonth) => kind,
                _ if part.role == PartRole::Number => SensitiveKind::Number,
                kind => kind,
            };
            let stand_in = self.stand_ins.borrow_mut().for_value(kind, value);
            let stand_in = match case {
                Spelling::Same => stand_in,
                Spelling::Upper => stand_in.to_uppercase(),
                Spelling::Lower => stand_in.to_lowercase(),
                Spelling::Digits => stand_in.replace('+', ""),
            };
            (stand_in != spelled).then_some((span, stand_in))
        };
        matches.into_iter().filter_map(edit).collect()
    }

    fn walk<T>(&self, scope: ScrubScope, walk: impl FnOnce(&mut Walker) -> T) -> T {
        walk(&mut Walker {
            visit: &mut |part| self.edits(scope, part),
            scrubs_by_name: &|kind| scope.scrubs_by_name(kind),
        })
    }

    /// Scrubs any text: prose, JSON, a URL, code or a table.
    pub fn text(&self, text: &str) -> String {
        apply_edits(text, self.walk(self.scope, |walk| walk.text(text, "")))
    }

    /// Scrubs the value of a header, a flag or a variable, taking its name into account.
    pub fn named_value(&self, name: &str, value: &str) -> String {
        apply_edits(
            value,
            self.walk(self.scope, |walk| {
                walk.named_value(value, name, FieldContext::at(NameLocation::Parameter))
            }),
        )
    }

    pub fn json(&self, document: &mut Value) {
        self.json_in_scope(self.scope, document);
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
        self.body_in_scope(self.scope, headers, body)
    }

    /// Scrubs a model's answer, without replacing any value for its field name alone. The model copied such a
    /// value from the request, and it can be restored for the agent only if it was replaced there too.
    pub fn model_answer(&self, headers: &Headers, body: &[u8]) -> Vec<u8> {
        self.body_in_scope(ScrubScope::ValuesAndPatterns, headers, body)
    }

    fn body_in_scope(&self, scope: ScrubScope, headers: &Headers, body: &[u8]) -> Vec<u8> {
        self.walk(scope, |walk| walk.body(headers, body))
    }

    /// Scrubs a request. Only its content type header is kept, since no other is ever stored or matched.
    pub fn request(&self, request: &Request) -> Request {
        Request {
            service: request.service,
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
            secret if learn::is_secret_cookie(name, secret) && !self.is_kept(secret) => {
                self.stand_ins.borrow_mut().for_value(SensitiveKind::Secret, secret)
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
