//! The steps that rewrite a body: JSON, a form, plain text, or the data of one event.

use bulwark_sdk::pointer;
use serde_json::Value;

use crate::step::{Aimed, LONGEST_TEXT, Step};
use crate::{check, form};

const FILLER: &str = " and so on";
const NO_SUCH_FIELD: Miss = Miss::Nothing("there is no such field");
const NOTHING_TO_CUT: Miss = Miss::Nothing("there is nothing to cut");
const ALREADY_SO: Miss = Miss::Nothing("the field has that value already");

/// Why a step changed nothing.
#[derive(Debug, PartialEq)]
pub enum Miss {
    Nothing(&'static str),
    /// The spec is at fault.
    TooLarge(String),
}

type Edited = Result<(), Miss>;

/// One step, at work on one body. For an event stream that is many documents.
pub struct Editor {
    pub step: Step,
    pub matching: String,
    max_body_bytes: usize,
    /// The size of all that it has been given, with what it has added.
    body_bytes: u64,
    /// Of the string that `cut-field` follows across events.
    chars_seen: usize,
}

impl Editor {
    pub fn new(Aimed { step, matching }: Aimed, max_body_bytes: usize) -> Self {
        Self { step, matching, max_body_bytes, body_bytes: 0, chars_seen: 0 }
    }

    pub fn apply(&mut self, body: &mut Vec<u8>, is_form: bool) -> Edited {
        self.body_bytes += body.len() as u64;
        let step = self.step.clone();
        let Some(path) = step.path() else { return self.edit_bytes(&step, body) };
        let edited = match serde_json::from_slice::<Value>(body) {
            Ok(mut json) => {
                self.edit_fields(&step, &mut json, path).map(|()| json.to_string().into_bytes())?
            }
            Err(_) if is_form => {
                let (mut fields, spelling) = form::parse(body);
                let before = spelling.encode(&fields);
                let path = if path == LONGEST_TEXT { path.into() } else { form::pointer(path) };
                self.edit_fields(&step, &mut fields, &path)?;
                Some(spelling.encode(&fields)).filter(|after| *after != before).ok_or(ALREADY_SO)?
            }
            Err(_) if path == LONGEST_TEXT => {
                let mut text =
                    str::from_utf8(body).map_err(|_| Miss::Nothing("the body is not text"))?.into();
                self.edit_field(&step, &mut text, "")?;
                text.as_str().map_or_else(|| text.to_string(), String::from).into_bytes()
            }
            Err(_) => return Err(Miss::Nothing("the body is neither JSON nor a form")),
        };
        // Escapes can make it larger than the edits foresaw.
        if edited.len() > body.len() {
            self.fits(edited.len() as u64)?;
        }
        *body = edited;
        Ok(())
    }

    fn fits(&self, bytes: u64) -> Edited {
        check::too_large(bytes, self.max_body_bytes).map_or(Ok(()), |why| Err(Miss::TooLarge(why)))
    }

    /// Called before the memory is taken.
    fn grow(&mut self, bytes: u64) -> Edited {
        self.body_bytes += bytes;
        self.fits(self.body_bytes)
    }

    fn edit_bytes(&mut self, step: &Step, body: &mut Vec<u8>) -> Edited {
        match step {
            Step::Truncate { keep } => {
                let kept = (body.len() as f64 * keep) as usize;
                if kept < body.len() { body.truncate(kept) } else { return Err(NOTHING_TO_CUT) }
            }
            Step::AppendText { text, .. } => {
                self.grow(text.len() as u64).map(|()| body.extend(text.as_bytes()))?
            }
            _ => return Err(Miss::Nothing("the step does not edit a body")),
        }
        Ok(())
    }

    fn edit_fields(&mut self, step: &Step, json: &mut Value, path: &str) -> Edited {
        let mut pointers = match path {
            LONGEST_TEXT => {
                longest_text(json, String::new()).into_iter().map(|(_, pointer)| pointer).collect()
            }
            _ => pointer::expand(json, path),
        };
        // From the back, so that a change to a list does not move the items that are still to come.
        if matches!(step, Step::DropField { .. } | Step::DuplicateItem { .. }) {
            pointers.reverse();
        }
        let mut edited = Err(NO_SUCH_FIELD);
        for pointer in pointers {
            match self.edit_field(step, json, &pointer) {
                Err(Miss::TooLarge(why)) => return Err(Miss::TooLarge(why)),
                result => edited = edited.or(result),
            }
        }
        edited
    }

    fn edit_field(&mut self, step: &Step, json: &mut Value, at: &str) -> Edited {
        match step {
            Step::SetField { value, create, .. } => {
                self.grow(value.to_string().len() as u64)?;
                set_field(json, at, value, create.unwrap_or(true))
            }
            Step::DropField { .. } => pointer::remove(json, at).map(drop).ok_or(NO_SUCH_FIELD),
            Step::DuplicateItem { times, .. } => {
                let item = json.pointer(at).ok_or(NO_SUCH_FIELD)?.clone();
                let Some((Value::Array(items), index)) = pointer::parent_mut(json, at) else {
                    return Err(Miss::Nothing("the field is not an item of a list"));
                };
                self.grow((item.to_string().len() as u64 + 1) * times)?;
                let index: usize = index.parse().map_err(|_| NO_SUCH_FIELD)?;
                items.splice(index..index, std::iter::repeat_n(item, *times as usize));
                Ok(())
            }
            _ => match json.pointer_mut(at).ok_or(NO_SUCH_FIELD)? {
                Value::String(text) => self.edit_text(step, text),
                _ => Err(Miss::Nothing("the field is not a string")),
            },
        }
    }

    fn edit_text(&mut self, step: &Step, text: &mut String) -> Edited {
        match step {
            Step::AppendText { text: more, .. } => self.grow(more.len() as u64).map(|()| text.push_str(more)),
            Step::InflateField { bytes, .. } if *bytes > text.len() as u64 => {
                let missing = *bytes as usize - text.len();
                self.grow(missing as u64)?;
                text.push_str(&FILLER.repeat(missing.div_ceil(FILLER.len()))[..missing]);
                Ok(())
            }
            Step::CutField { keep, chars, .. } => {
                let length = text.chars().count();
                let allowed = chars.map(|chars| chars.saturating_sub(self.chars_seen));
                self.chars_seen += length;
                let kept = allowed.unwrap_or((length as f64 * keep.unwrap_or_default()) as usize);
                let (end, _) = text.char_indices().nth(kept).ok_or(NOTHING_TO_CUT)?;
                text.truncate(end);
                Ok(())
            }
            _ => Err(Miss::Nothing("the field is that large already")),
        }
    }
}

/// The length and the pointer of the longest string at or below `at`.
fn longest_text(value: &Value, at: String) -> Option<(usize, String)> {
    match value {
        Value::String(text) => Some((text.len(), at)),
        _ => {
            pointer::children(value, &at).into_iter().filter_map(|(at, child)| longest_text(child, at)).max()
        }
    }
}

fn set_field(json: &mut Value, at: &str, value: &Value, create: bool) -> Edited {
    match json.pointer_mut(at) {
        Some(field) if field == value => return Err(ALREADY_SO),
        Some(field) => *field = value.clone(),
        None if !create => return Err(NO_SUCH_FIELD),
        None => match pointer::parent_mut(json, at) {
            Some((Value::Object(fields), key)) => drop(fields.insert(key, value.clone())),
            Some((Value::Array(items), key)) if key == "-" => items.push(value.clone()),
            _ => return Err(Miss::Nothing("the field's parent does not exist")),
        },
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn edit(editor: &mut Editor, body: &str) -> Result<String, Miss> {
        let (is_form, mut body) = (body.contains('='), body.as_bytes().to_vec());
        editor.apply(&mut body, is_form)?;
        Ok(String::from_utf8(body).unwrap())
    }

    fn editor(step: Value) -> Editor {
        Editor::new(check::step(step, "", usize::MAX).unwrap(), 100)
    }

    fn edited(step: Value, body: &str) -> Result<String, Miss> {
        edit(&mut editor(step), body)
    }

    #[test]
    fn edits_follow_json_pointers() {
        let body = r#"{"a/b":[1,2],"note":"hé"}"#;
        for (step, expected) in [
            (json!({"do": "set-field", "path": "/a~1b/0", "value": 9}), r#"{"a/b":[9,2],"note":"hé"}"#),
            (json!({"do": "set-field", "path": "/a~1b/*", "value": 2}), r#"{"a/b":[2,2],"note":"hé"}"#),
            (json!({"do": "set-field", "path": "/a~1b/-", "value": 3}), r#"{"a/b":[1,2,3],"note":"hé"}"#),
            (json!({"do": "set-field", "path": "/z"}), r#"{"a/b":[1,2],"note":"hé","z":null}"#),
            (json!({"do": "drop-field", "path": "/a~1b/0"}), r#"{"a/b":[2],"note":"hé"}"#),
            (json!({"do": "drop-field", "path": "/a~1b/*"}), r#"{"a/b":[],"note":"hé"}"#),
            (json!({"do": "drop-field", "path": "/a~1b"}), r#"{"note":"hé"}"#),
            (json!({"do": "append-text", "path": "/note", "text": "\"!"}), r#"{"a/b":[1,2],"note":"hé\"!"}"#),
            (
                json!({"do": "append-text", "path": "longest-text", "text": "!"}),
                r#"{"a/b":[1,2],"note":"hé!"}"#,
            ),
            (json!({"do": "cut-field", "path": "/note", "keep": 0.5}), r#"{"a/b":[1,2],"note":"h"}"#),
            (json!({"do": "inflate-field", "path": "/note", "bytes": 7}), r#"{"a/b":[1,2],"note":"hé and"}"#),
            (json!({"do": "duplicate-item", "path": "/a~1b/*"}), r#"{"a/b":[1,1,2,2],"note":"hé"}"#),
            (json!({"do": "truncate", "keep": 0.25}), r#"{"a/b""#),
        ] {
            assert_eq!(edited(step, body).unwrap(), expected);
        }
    }

    #[test]
    fn the_same_edits_work_on_a_form() {
        let body = "amount=49&meta%5Bnote%5D=a+b&tag=x&tag=y";
        for (step, expected) in [
            (
                json!({"do": "set-field", "path": "/amount", "value": 4900}),
                "amount=4900&meta%5Bnote%5D=a+b&tag=x&tag=y",
            ),
            (json!({"do": "drop-field", "path": "/meta/note"}), "amount=49&tag=x&tag=y"),
            (
                json!({"do": "append-text", "path": "/meta[note]", "text": "&c"}),
                "amount=49&meta%5Bnote%5D=a+b%26c&tag=x&tag=y",
            ),
            (
                json!({"do": "cut-field", "path": "longest-text", "chars": 1}),
                "amount=49&meta%5Bnote%5D=a&tag=x&tag=y",
            ),
            (
                json!({"do": "duplicate-item", "path": "/tag/0"}),
                "amount=49&meta%5Bnote%5D=a+b&tag=x&tag=x&tag=y",
            ),
        ] {
            assert_eq!(edited(step, body).unwrap(), expected);
        }
        assert_eq!(edited(json!({"do": "set-field", "path": "/amount", "value": 49}), body), Err(ALREADY_SO));
    }

    #[test]
    fn a_count_of_characters_runs_across_documents() {
        let mut editor = editor(json!({"do": "cut-field", "path": "/d", "chars": 4}));
        let cut = ["abc", "def", "g"].map(|delta| edit(&mut editor, &json!({"d": delta}).to_string()));
        assert_eq!(cut, [Err(NOTHING_TO_CUT), Ok(r#"{"d":"d"}"#.into()), Ok(r#"{"d":""}"#.into())]);
    }

    #[test]
    fn an_edit_that_changes_nothing_says_why() {
        assert_eq!(edited(json!({"do": "drop-field", "path": "/x"}), "{}"), Err(NO_SUCH_FIELD));
        assert_eq!(edited(json!({"do": "drop-field", "path": "/2"}), "[1]"), Err(NO_SUCH_FIELD));
        assert_eq!(
            edited(json!({"do": "set-field", "path": "/x", "create": false}), "{}"),
            Err(NO_SUCH_FIELD)
        );
        assert_eq!(
            edited(json!({"do": "set-field", "path": "/x"}), "<p>"),
            Err(Miss::Nothing("the body is neither JSON nor a form"))
        );
        assert_eq!(edited(json!({"do": "truncate", "keep": 0.5}), ""), Err(NOTHING_TO_CUT));
    }

    #[test]
    fn growth_stops_at_the_limit_however_it_adds_up() {
        for step in [
            json!({"do": "inflate-field", "path": "/*", "bytes": 60}),
            json!({"do": "duplicate-item", "path": "/0", "times": 50}),
        ] {
            assert!(matches!(edited(step, r#"["a","b"]"#), Err(Miss::TooLarge(_))));
        }
    }
}
