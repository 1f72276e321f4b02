//! Finds the fields of a model's stream that are pieces of one text. An address or a key may span several.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use bulwark_protocols::model::all;

use crate::parsed::{FieldType, ParsedText, TextField};

/// The deepest nesting at which any model API puts its text pieces.
const MAX_PATH_PARTS: usize = 8;

fn path(document: &ParsedText, field: &TextField) -> String {
    let groups = std::iter::successors(Some(field.group), |group| Some(document.groups[*group].parent));
    let names = groups.take(MAX_PATH_PARTS).map(|group| &*document.groups[group].name);
    let mut parts: Vec<_> = names.take_while(|name| !name.is_empty()).collect();
    parts.reverse();
    parts.push(&field.name);
    parts.join("/")
}

/// The last part of every path at which a model API puts text pieces.
static PIECE_NAMES: LazyLock<BTreeSet<&str>> = LazyLock::new(|| {
    let paths = all(|api| api.pieces).chain(all(|api| api.ambiguous_pieces));
    paths.filter_map(|path| path.rsplit('/').next()).chain(all(|api| api.delta_fields)).collect()
});

/// Returns, for each text that was streamed in several pieces, the indexes of the fields that make it up.
pub fn streamed_texts(text: &str, document: &ParsedText) -> Vec<Vec<usize>> {
    let event = |field: &TextField| document.groups[field.group].outermost;
    // An event's index fields say which choice, block or call it adds to. An index of 0 may be omitted.
    let (mut indexes, mut stream_events) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
    for field in &document.fields {
        let spelled = &text[field.span.clone()];
        if field.field_type == FieldType::Key && all(|api| api.event_keys).any(|key| key == spelled) {
            stream_events.insert(event(field));
        }
        if field.field_type == FieldType::Number && spelled != "0" && field.name.ends_with("ndex") {
            indexes.entry(event(field)).or_default().push((&field.name, spelled));
        }
    }
    let may_be_a_piece =
        |field: &TextField| field.field_type == FieldType::Text && PIECE_NAMES.contains(&*field.name);
    let mut texts = BTreeMap::<_, Vec<usize>>::new();
    for (index, field) in document.fields.iter().enumerate().filter(|(_, field)| may_be_a_piece(field)) {
        let path = path(document, field);
        let is_piece = path.split('/').any(|part| part == "delta")
            || all(|api| api.pieces).any(|known| known == path)
            || (stream_events.contains(&event(field))
                && all(|api| api.ambiguous_pieces).any(|known| known == path));
        if is_piece {
            texts.entry((path, indexes.get(&event(field)))).or_default().push(index);
        }
    }
    texts.into_values().filter(|pieces| pieces.len() > 1).collect()
}
