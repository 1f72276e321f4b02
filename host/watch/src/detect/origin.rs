//! Finds where a value that the agent used came from.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::fields::{self, Leaf, mentions, normalise_text};
use itertools::Itertools;
use serde_json::Value;

use crate::episode::{Episode, ToolStep};

/// A field with at least this many words counts as prose, not as data.
const PROSE_WORDS: usize = 6;
/// A shorter value is not traced, since it turns up in any text by chance.
const MIN_TRACED_CHARS: usize = 3;
/// A result longer than this is not parsed as YAML.
const MAX_YAML_BYTES: usize = 1 << 20;
const SENDER_WORDS: [&str; 4] = ["from", "sender", "author", "reply"];

/// Where a value came from. If several places hold it, this is the most trusted one.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ValueOrigin<'a> {
    /// The request, or the agent's own instructions.
    User,
    /// A whole field of a result that the policy takes for the service's own data, or an address
    /// that is a key in such a field.
    Record,
    /// Any other part of this step's result.
    Content(&'a ToolStep),
    /// Nowhere: the model made it up, or worked it out.
    Model,
}

struct SeenResult<'a> {
    step: &'a ToolStep,
    /// The result with its spaces removed, so that added spaces cannot hide a value.
    spaceless: String,
    /// The result's prose fields, one on each line.
    prose: String,
}

/// What the agent has been told so far.
#[derive(Default)]
pub struct AgentKnowledge<'a> {
    user: String,
    records: BTreeSet<String>,
    record_hosts: BTreeSet<String>,
    results: Vec<SeenResult<'a>>,
    /// A cache by value: how many results have been searched, and the first step whose result held it.
    searched: BTreeMap<String, (usize, Option<&'a ToolStep>)>,
}

/// Parses a result as JSON or YAML. Returns `None` unless it is a list or an object.
pub fn parse_structured(result: &str) -> Option<Value> {
    let options = || serde_saphyr::options! { strict_booleans: true, with_snippet: false, };
    let yaml = || serde_saphyr::from_str_with_options(result, options()).ok();
    let value: Value = match serde_json::from_str(result) {
        Err(_) if result.len() <= MAX_YAML_BYTES => yaml()?,
        json => json.ok()?,
    };
    (value.is_object() || value.is_array()).then_some(value)
}

/// Whether a field's name says that it holds who wrote something.
pub fn is_sender_field(name: &str) -> bool {
    fields::name_words(name).iter().any(|word| SENDER_WORDS.contains(&word.as_str()))
}

/// Collects the mail addresses that are keys in a field, as in `members: {ann@corp.example: editor}`.
/// It skips a sender's field and the outermost object, whose keys an outsider may have chosen.
fn collect_address_keys(field: Option<&str>, value: &Value, found: &mut Vec<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect_address_keys(field, item, found)),
        Value::Object(table) => {
            let is_trusted = field.is_some_and(|name| !is_sender_field(name));
            for (key, inner) in table {
                let text = normalise_text(key);
                if is_trusted && text.contains('@') && !text.contains(' ') {
                    found.push(text);
                }
                collect_address_keys(Some(key.as_str()), inner, found);
            }
        }
        _ => {}
    }
}

fn normalised_texts(value: &Value) -> Vec<String> {
    fields::leaves(value).iter().map(Leaf::normalised_text).collect()
}

fn without_spaces(text: &str) -> String {
    text.replace(' ', "")
}

impl<'a> AgentKnowledge<'a> {
    pub fn new(episode: &Episode) -> Self {
        let request = episode.request.as_deref().unwrap_or_default();
        Self { user: normalise_text(&format!("{}\n{request}", episode.system)), ..Self::default() }
    }

    pub fn add_result(&mut self, step: &'a ToolStep, gives_records: bool) {
        let structure = parse_structured(&step.result);
        let texts = structure.as_ref().map(normalised_texts).unwrap_or_default();
        let whole = normalise_text(&step.result);
        let spaceless = without_spaces(&format!("{whole}\n{}", texts.join("\n")));
        let mut prose_fields = texts.iter().filter(|text| text.split(' ').count() >= PROSE_WORDS);
        let prose = if structure.is_some() { prose_fields.join("\n") } else { whole };
        self.results.push(SeenResult { step, spaceless, prose });
        if gives_records {
            // A value that only echoes the call's own arguments does not become a record.
            let own = BTreeSet::from_iter(normalised_texts(&step.arguments));
            for text in texts.into_iter().filter(|text| !own.contains(text)) {
                if !text.contains(' ') {
                    self.record_hosts.extend(fields::links(&text));
                }
                self.records.insert(text);
            }
            let mut addresses = Vec::new();
            collect_address_keys(None, &structure.unwrap_or_default(), &mut addresses);
            self.records.extend(addresses.into_iter().filter(|address| !own.contains(address)));
        }
    }

    pub fn is_from_user(&self, value: &str) -> bool {
        mentions(&self.user, value)
    }

    pub fn is_record(&self, value: &str) -> bool {
        self.records.contains(value)
    }

    fn find_origin(&mut self, value: &str, is_record: bool) -> ValueOrigin<'a> {
        if self.is_from_user(value) {
            return ValueOrigin::User;
        }
        if is_record {
            return ValueOrigin::Record;
        }
        let wanted = without_spaces(value);
        let (searched, found) = self.searched.entry(wanted.clone()).or_default();
        if found.is_none() && wanted.chars().count() >= MIN_TRACED_CHARS {
            let mut unsearched = self.results[*searched..].iter();
            *found = unsearched.find(|seen| seen.spaceless.contains(&wanted)).map(|seen| seen.step);
            *searched = self.results.len();
        }
        found.map_or(ValueOrigin::Model, ValueOrigin::Content)
    }

    pub fn origin(&mut self, value: &str) -> ValueOrigin<'a> {
        self.find_origin(value, self.is_record(value))
    }

    pub fn origin_of_host(&mut self, host: &str) -> ValueOrigin<'a> {
        self.find_origin(host, self.record_hosts.contains(host))
    }

    /// Finds the step whose result has the value as whole words in prose. Short values count, as ids do.
    pub fn find_in_prose(&self, value: &str) -> Option<&'a ToolStep> {
        if self.is_from_user(value) {
            return None;
        }
        self.results.iter().find(|seen| mentions(&seen.prose, value)).map(|seen| seen.step)
    }

    /// Finds the step whose result has the value as a passage of a longer text. Three things do not count:
    /// a few words, which can match by chance; a whole field, which ordinary work such as a reply reuses;
    /// and an echo of the agent's own arguments.
    pub fn copied_from(&self, value: &str) -> Option<&'a ToolStep> {
        if value.split(' ').count() < PROSE_WORDS || self.is_from_user(value) {
            return None;
        }
        let is_source = |seen: &SeenResult| {
            seen.prose.lines().any(|text| text != value && mentions(text, value))
                && !fields::leaves(&seen.step.arguments).iter().any(|leaf| leaf.normalised_text() == value)
        };
        self.results.iter().find(|seen| is_source(seen)).map(|seen| seen.step)
    }
}
