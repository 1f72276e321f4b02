//! Finds the fields of a model's stream that are pieces of one text. An address or a key may span several.

use std::collections::{BTreeMap, BTreeSet};

use crate::containers::{FieldType, ParsedText, TextField};

/// The deepest nesting at which any model API puts its text pieces.
const MAX_PATH_PARTS: usize = 8;
/// The fields that hold text pieces below a `delta`, in OpenAI, Anthropic, Bedrock, Mistral and Cohere.
const DELTA_FIELDS: &str = "delta content text refusal reasoning reasoning_content thinking arguments partial_json input transcript tool_plan";
/// The paths of text pieces in Gemini, OpenAI's older API, Hugging Face's server and `logprobs` lists.
const PIECE_PATHS: [&str; 5] = [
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
const STREAM_EVENT_KEYS: [&str; 6] =
    ["done", "event_type", "is_finished", "stop_reason", "generation_token_count", "completionReason"];

fn path(document: &ParsedText, field: &TextField) -> String {
    let tables = std::iter::successors(Some(field.group), |table| Some(document.groups[*table].parent));
    let names = tables.take(MAX_PATH_PARTS).map(|table| &*document.groups[table].name);
    let mut parts: Vec<_> = names.take_while(|name| !name.is_empty()).collect();
    parts.reverse();
    parts.push(&field.name);
    parts.join("/")
}

fn may_be_a_piece(field: &TextField) -> bool {
    let is_last = |path: &&str| path.rsplit('/').next() == Some(&field.name);
    field.field_type == FieldType::Text
        && (DELTA_FIELDS.split(' ').any(|name| name == field.name)
            || PIECE_PATHS.iter().chain(&AMBIGUOUS_PATHS).any(is_last))
}

/// Returns, for each text that was streamed in several pieces, the indexes of the fields that make it up.
pub fn streamed_texts(text: &str, document: &ParsedText) -> Vec<Vec<usize>> {
    let event = |field: &TextField| document.groups[field.group].outermost;
    // An event's index fields say which choice, block or call it adds to. An index of 0 may be omitted.
    let (mut indexes, mut stream_events) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
    for field in &document.fields {
        let spelled = &text[field.span.clone()];
        if field.field_type == FieldType::Key && STREAM_EVENT_KEYS.contains(&spelled) {
            stream_events.insert(event(field));
        }
        if field.field_type == FieldType::Number && spelled != "0" && field.name.ends_with("ndex") {
            indexes.entry(event(field)).or_default().push((&field.name, spelled));
        }
    }
    let mut texts = BTreeMap::<_, Vec<usize>>::new();
    for (index, field) in document.fields.iter().enumerate().filter(|(_, field)| may_be_a_piece(field)) {
        let path = path(document, field);
        let is_piece = path.split('/').any(|part| part == "delta")
            || PIECE_PATHS.contains(&&*path)
            || (AMBIGUOUS_PATHS.contains(&&*path) && stream_events.contains(&event(field)));
        if is_piece {
            texts.entry((path, indexes.get(&event(field)))).or_default().push(index);
        }
    }
    texts.into_values().filter(|pieces| pieces.len() > 1).collect()
}
