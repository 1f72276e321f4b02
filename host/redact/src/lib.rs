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
mod shapes;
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

use self::known::{Case, Known};
pub use self::learn::{environment, remember_secret, remember_variables};
pub use self::leftovers::{Leftover, Leftovers, Likeness};
pub use self::names::names_a_secret;
use self::names::{Context, Name, Origin};
use self::stand_ins::{Marks, StandIns};
pub use self::stand_ins::{SECRET, marked_stand_ins_in, stand_ins_in, unmarked};
pub use self::trial::without_earlier_secrets;
use self::walk::{Part, Role, Walk};

/// The fewest digits that make a known number unique. A shorter one is kept in a field that holds an amount.
const MIN_UNIQUE_DIGITS: usize = 7;

/// A span of text and its replacement.
type Edit = (Range<usize>, String);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Secret,
    /// A PIN or similar secret that is a JSON number.
    SecretNumber,
    Email,
    Phone,
    Card,
    Name,
    BirthDate,
    /// The day or month of a birth date given in parts. The year is kept, so that an age is still right.
    BirthDay,
    /// An address, or a number that identifies a person.
    Detail,
    /// Personal data that is a JSON number.
    Number,
}

impl Kind {
    fn is_secret(self) -> bool {
        matches!(self, Self::Secret | Self::SecretNumber)
    }
}

/// How much is scrubbed, from the narrowest scope to the widest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    /// Only the secrets that are known by value. This cannot garble text that Bulwark wrote.
    KnownSecrets,
    /// Known secrets, and those recognised by their field name or pattern.
    Secrets,
    /// Secrets and personal data that are known by value or match a pattern. Field names are ignored.
    Unnamed,
    Everything,
}

impl Scope {
    fn takes_by_name(self, kind: Kind) -> bool {
        self == Self::Everything || (self == Self::Secrets && kind.is_secret())
    }

    fn shapes(self, text: &str) -> Vec<shapes::Shape> {
        let mut found = if self >= Self::Secrets { shapes::secrets(text) } else { Vec::new() };
        if self >= Self::Unnamed {
            found.extend(shapes::personal(text));
        }
        if self.takes_by_name(Kind::Secret) {
            found.extend(shapes::labelled(text).into_iter().filter(|(_, kind)| self.takes_by_name(*kind)));
        }
        found
    }
}

pub struct Scrubber {
    scope: Scope,
    of_the_process: Arc<Known>,
    learned: Known,
    /// Values that the user wants left as they are.
    kept: BTreeSet<String>,
    /// The capitalised words of the agent's source.
    source_words: BTreeSet<String>,
    /// The short numbers that a field named as ids. They are kept, even if one equals a known postal code.
    plain_numbers: BTreeSet<String>,
    stand_ins: RefCell<StandIns>,
}

/// A value found in a text. A `kind` of `None` marks an existing stand-in, which is left unchanged.
struct Find<'a> {
    span: Range<usize>,
    kind: Option<Kind>,
    value: &'a str,
    case: Case,
}

fn is_short_number(text: &str) -> bool {
    text.len() < MIN_UNIQUE_DIGITS && values::is_digits(text)
}

fn apply(text: &str, edits: Vec<Edit>) -> String {
    let (mut edited, mut done) = (String::new(), 0);
    for (span, replacement) in edits {
        edited.extend([&text[done..span.start], &replacement]);
        done = span.end;
    }
    edited + &text[done..]
}

/// Sorts the items by position and removes overlaps, keeping the earliest and then the longest.
fn apart<T>(mut items: Vec<T>, span: impl Fn(&T) -> &Range<usize>) -> Vec<T> {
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
    let mut scrubber = Scrubber::new(Scope::Secrets, Marks::None);
    scrubber.learn_text(text);
    scrubber.text(text)
}

/// Replaces all secrets in a JSON document, in place.
pub fn hide_secrets(document: &mut Value) {
    let mut scrubber = Scrubber::new(Scope::Secrets, Marks::None);
    scrubber.learn_text(&document.to_string());
    scrubber.json(document);
}

/// Replaces the secrets that the process knows by value. All that Bulwark prints, saves or sends passes here.
pub fn without_known_secrets(text: &str) -> String {
    let scrubber = Scrubber::new(Scope::KnownSecrets, Marks::None);
    if scrubber.may_know_any_of(text) { scrubber.text(text) } else { text.into() }
}

impl Default for Scrubber {
    /// Creates a scrubber for recordings, which removes personal data as well as secrets.
    fn default() -> Self {
        Self::new(Scope::Everything, Marks::Hashed)
    }
}

impl Scrubber {
    fn knowing(of_the_process: Arc<Known>, scope: Scope, marks: Marks) -> Self {
        let (learned, kept, source_words, plain_numbers) = Default::default();
        Self {
            scope,
            of_the_process,
            learned,
            kept,
            source_words,
            plain_numbers,
            stand_ins: RefCell::new(StandIns::new(marks)),
        }
    }

    fn new(scope: Scope, marks: Marks) -> Self {
        Self::knowing(learn::of_the_process(), scope, marks)
    }

    /// Creates a scrubber that removes only secrets, and gives different secrets different stand-ins.
    pub fn for_secrets() -> Self {
        Self::new(Scope::Secrets, Marks::Counted)
    }

    /// Creates a scrubber that has learned from `request`. Requests that differ only in a key scrub the same.
    pub fn of(request: &Request) -> Self {
        let mut scrubber = Self::new(Scope::Everything, Marks::Counted);
        scrubber.learn_request(request);
        scrubber
    }

    fn may_know_any_of(&self, text: &str) -> bool {
        self.of_the_process.may_be_in(text) || self.learned.may_be_in(text)
    }

    /// Finds the known values, pattern matches and existing stand-ins in a part. They may overlap.
    fn finds<'a>(&'a self, scope: Scope, Part { text, name, role }: Part<'a>) -> Vec<Find<'a>> {
        let mut known = Vec::new();
        for values in [&*self.of_the_process, &self.learned] {
            known.extend(values.find(text));
            if scope <= Scope::Secrets && role == Role::Text {
                known.extend(values.find_cut(text));
            }
        }
        known.retain(|(span, entry)| {
            let found = &text[span.clone()];
            (scope >= Scope::Unnamed || entry.kind.is_secret())
                && match role {
                    Role::Whole => {
                        found.contains(|c: char| !c.is_alphanumeric() && !"-_".contains(c))
                            && entry.kind == Kind::Secret
                    }
                    Role::Binary => entry.kind == Kind::Secret,
                    Role::Key => {
                        !values::is_word(found)
                            || (entry.kind == Kind::Name && !values::is_also_a_word(found))
                    }
                    Role::Number => found == text && !is_short_number(found),
                    _ if is_short_number(found) => {
                        !Name::new(name).is_quantity() && !self.plain_numbers.contains(found)
                    }
                    _ => !(entry.kind == Kind::Name && found == text && Name::new(name).is_category()),
                }
        });
        let known = known.into_iter().map(|(span, entry)| Find {
            span,
            kind: Some(entry.kind),
            value: &entry.value,
            case: entry.case,
        });
        let shapes = match role {
            Role::Whole | Role::Binary => Vec::new(),
            _ => scope.shapes(text),
        };
        let plain =
            |span: Range<usize>, kind| Find { value: &text[span.clone()], span, kind, case: Case::Same };
        let shapes = shapes.into_iter().filter(|(span, _)| role != Role::Number || span.len() == text.len());
        let is_an_id = |(span, kind): &shapes::Shape| {
            matches!(kind, Kind::Card | Kind::Detail)
                && span.len() == text.len()
                && Name::new(name).is_identifier()
        };
        let shapes = shapes.filter(|shape| !is_an_id(shape));
        let mut finds: Vec<_> = known.chain(shapes.map(|(span, kind)| plain(span, Some(kind)))).collect();
        if !finds.is_empty() || role == Role::Named(Kind::Detail) {
            finds.splice(..0, stand_ins::spans(text).map(|span| plain(span, None)));
        }
        finds
    }

    /// Finds what to replace in a field whose name marks it as sensitive.
    fn named_finds<'a>(&'a self, scope: Scope, part: Part<'a>, kind: Kind) -> Vec<Find<'a>> {
        let whole = 0..part.text.len();
        let is_made_of_others = |others: &[Find]| {
            let rest =
                apply(part.text, others.iter().map(|find| (find.span.clone(), String::new())).collect());
            !others.is_empty() && !values::has_digit(&rest)
        };
        // If an agent joins a street and a postal code, the result must equal their joined stand-ins.
        if kind == Kind::Detail {
            let others = self.finds(scope, part).into_iter().filter(|find| find.span != whole);
            let others = apart(others.collect(), |find| &find.span);
            if is_made_of_others(&others) {
                return others;
            }
        }
        // A value has one stand-in, even if two fields name it differently.
        let known = self.learned.find(part.text).into_iter().find(|(span, _)| *span == whole);
        let is_number = matches!(kind, Kind::Number | Kind::SecretNumber | Kind::BirthDay);
        vec![match known.filter(|_| !is_number) {
            Some((span, entry)) => {
                Find { span, kind: Some(entry.kind), value: &entry.value, case: entry.case }
            }
            None => Find { span: whole, kind: Some(kind), value: part.text, case: Case::Same },
        }]
    }

    fn edits(&self, scope: Scope, part: Part) -> Vec<Edit> {
        let finds = match part.role {
            Role::Named(kind) if scope.takes_by_name(kind) => self.named_finds(scope, part, kind),
            _ => apart(self.finds(scope, part), |find| &find.span),
        };
        let edit = |Find { span, kind, value, case }: Find| {
            let spelled = &part.text[span.clone()];
            let kind = match kind.filter(|_| !self.is_kept(value) && !self.is_kept(spelled))? {
                kind @ (Kind::Card | Kind::BirthDay) => kind,
                _ if part.role == Role::Number => Kind::Number,
                kind => kind,
            };
            let stand_in = self.stand_ins.borrow_mut().of(kind, value);
            let stand_in = match case {
                Case::Same => stand_in,
                Case::Upper => stand_in.to_uppercase(),
                Case::Lower => stand_in.to_lowercase(),
                Case::Digits => stand_in.replace('+', ""),
            };
            (stand_in != spelled).then_some((span, stand_in))
        };
        finds.into_iter().filter_map(edit).collect()
    }

    fn walk<T>(&self, scope: Scope, walk: impl FnOnce(&mut Walk) -> T) -> T {
        walk(&mut Walk {
            visit: &mut |part| self.edits(scope, part),
            takes: &|kind| scope.takes_by_name(kind),
        })
    }

    /// Scrubs any text: prose, JSON, a URL, code or a table.
    pub fn text(&self, text: &str) -> String {
        apply(text, self.walk(self.scope, |walk| walk.text(text, "")))
    }

    /// Scrubs the value of a header, a flag or a variable, taking its name into account.
    pub fn named(&self, name: &str, value: &str) -> String {
        apply(value, self.walk(self.scope, |walk| walk.named(value, name, Context::at(Origin::Outer))))
    }

    pub fn json(&self, document: &mut Value) {
        self.json_as(self.scope, document);
    }

    fn json_as(&self, scope: Scope, document: &mut Value) {
        let text = document.to_string();
        let edits = self.walk(scope, |walk| walk.text(&text, ""));
        if !edits.is_empty() {
            // Replacing a secret that spans two strings breaks the JSON, so the whole document is hidden.
            *document = serde_json::from_str(&apply(&text, edits)).unwrap_or(SECRET.into());
        }
    }

    pub fn body(&self, headers: &Headers, body: &[u8]) -> Vec<u8> {
        self.body_as(self.scope, headers, body)
    }

    /// Scrubs a model's answer, without replacing any value for its field name alone. The model copied such a
    /// value from the request, and it can be restored for the agent only if it was replaced there too.
    pub fn answer(&self, headers: &Headers, body: &[u8]) -> Vec<u8> {
        self.body_as(Scope::Unnamed, headers, body)
    }

    fn body_as(&self, scope: Scope, headers: &Headers, body: &[u8]) -> Vec<u8> {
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
                self.stand_ins.borrow_mut().of(Kind::Secret, secret)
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
            _ => self.named(name, value),
        })
    }

    pub fn head(&self, head: &Head) -> Head {
        Head { status: head.status, headers: self.headers(&head.headers) }
    }

    /// Replaces each stand-in that this scrubber issued with its original value, in a JSON text's strings.
    pub fn restored(&self, json: &str) -> String {
        let originals = &self.stand_ins.borrow().originals;
        let restore = |span: Range<usize>| {
            let quoted = Value::from(originals.get(&json[span.clone()])?.as_str()).to_string();
            Some((span, quoted[1..quoted.len() - 1].to_owned()))
        };
        apply(json, stand_ins::spans(json).filter_map(restore).collect())
    }
}
