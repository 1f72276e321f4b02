//! Finds the fields of a model's stream that are pieces of one text. An address or a key may span several.

use std::collections::{BTreeMap, BTreeSet};

use crate::containers::{Document, Field, Form};

/// The deepest nesting at which any model API puts its text pieces.
const MAX_PATH_PARTS: usize = 8;
/// The fields that hold text pieces below a `delta`, in OpenAI, Anthropic, Bedrock, Mistral and Cohere.
const IN_A_DELTA: &str = "delta content text refusal reasoning reasoning_content thinking arguments partial_json input transcript tool_plan";
/// The paths of text pieces in Gemini, OpenAI's older API, Hugging Face's server and `logprobs` lists.
const PATHS: [&str; 5] = [
    "candidates/content/parts/text",
    "candidates/content/parts/functionCall/partialArgs/stringValue",
    "choices/text",
    "token/text",
    "choices/logprobs/content/token",
];
/// The paths of text pieces in Ollama, Cohere's older API and Bedrock's own models. Ordinary records can have
/// such fields too, so they count only in an event that also has one of the keys in the next list.
const AMBIGUOUS_PATHS: [&str; 8] = [
    "message/content",
    "message/thinking",
    "response",
    "thinking",
    "text",
    "completion",
    "generation",
    "outputText",
];
const EVENT_SIGNS: [&str; 6] =
    ["done", "event_type", "is_finished", "stop_reason", "generation_token_count", "completionReason"];

fn path(document: &Document, field: &Field) -> String {
    let tables = std::iter::successors(Some(field.table), |table| Some(document.tables[*table].parent));
    let names = tables.take(MAX_PATH_PARTS).map(|table| &*document.tables[table].name);
    let mut parts: Vec<_> = names.take_while(|name| !name.is_empty()).collect();
    parts.reverse();
    parts.push(&field.name);
    parts.join("/")
}

fn may_be_a_piece(field: &Field) -> bool {
    let is_last = |path: &&str| path.rsplit('/').next() == Some(&field.name);
    field.form == Form::Text
        && (IN_A_DELTA.split(' ').any(|name| name == field.name)
            || PATHS.iter().chain(&AMBIGUOUS_PATHS).any(is_last))
}

/// Returns, for each text that was streamed in several pieces, the indexes of the fields that make it up.
pub fn texts(text: &str, document: &Document) -> Vec<Vec<usize>> {
    let event = |field: &Field| document.tables[field.table].outermost;
    // An event's index fields say which choice, block or call it adds to. An index of 0 may be omitted.
    let (mut indexes, mut signed) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
    for field in &document.fields {
        let spelled = &text[field.span.clone()];
        if field.form == Form::Key && EVENT_SIGNS.contains(&spelled) {
            signed.insert(event(field));
        }
        if field.form == Form::Number && spelled != "0" && field.name.ends_with("ndex") {
            indexes.entry(event(field)).or_default().push((&field.name, spelled));
        }
    }
    let mut texts = BTreeMap::<_, Vec<usize>>::new();
    for (index, field) in document.fields.iter().enumerate().filter(|(_, field)| may_be_a_piece(field)) {
        let path = path(document, field);
        let is_piece = path.split('/').any(|part| part == "delta")
            || PATHS.contains(&&*path)
            || (AMBIGUOUS_PATHS.contains(&&*path) && signed.contains(&event(field)));
        if is_piece {
            texts.entry((path, indexes.get(&event(field)))).or_default().push(index);
        }
    }
    texts.into_values().filter(|pieces| pieces.len() > 1).collect()
}
