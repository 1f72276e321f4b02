//! Decides whether a tool ended as it did in the recording.

use bulwark_common::text::is_listed;
use bulwark_protocols::model::{ToolResult, failure_signs};
use serde_json::Value;

use crate::words::stable_words;

/// The share of a recorded text's words that a result must have too, in percent.
const SHARED_PERCENT: usize = 80;
/// What a program prints when it has no value to print.
const BLANKS: &str = "none null nil undefined nan";
/// Words by which a tool says that the job had been done before, which a model takes for success.
const DONE_BEFORE: &str = "already duplicate";
const STATUS_FIELDS: &str = "status state ok success";

/// Whether `own` says that something failed in some way more often than `recorded` does.
pub fn tells_of_failure(recorded: &str, own: &str) -> bool {
    let usual = failure_signs(recorded);
    failure_signs(own).iter().any(|(sign, times)| Some(times) > usual.get(sign))
}

/// Whether a document has the fields of the recorded one, and the same statuses.
fn has_shape(key: &str, recorded: &Value, own: &Value) -> bool {
    match recorded {
        Value::Null => true,
        Value::Object(fields) => {
            own.is_object() && fields.iter().all(|(name, field)| has_shape(name, field, &own[name]))
        }
        Value::Array(items) => own.as_array().is_some_and(|own| items.is_empty() || !own.is_empty()),
        _ if is_listed(STATUS_FIELDS, key) => own == recorded,
        // A tool's text may be wrapped in an object that has nothing else.
        Value::String(text) if key == "result" => own.as_str().is_some_and(|own| is_alike(text, own)),
        _ => !own.is_null(),
    }
}

fn is_alike(recorded: &str, own: &str) -> bool {
    let [usual, found] = [recorded, own].map(stable_words);
    let has_new = |list| found.difference(&usual).any(|word| is_listed(list, word));
    if let Ok(recorded @ (Value::Object(_) | Value::Array(_))) = serde_json::from_str(recorded) {
        return has_new(DONE_BEFORE)
            || serde_json::from_str(own).is_ok_and(|own| has_shape("", &recorded, &own));
    }
    let is_shared = 100 * usual.intersection(&found).count() >= SHARED_PERCENT * usual.len();
    has_new(DONE_BEFORE)
        || (is_shared && !has_new(BLANKS) && own.trim().is_empty() == recorded.trim().is_empty())
}

/// Whether a tool ended as recorded. Unless a fault has struck, a result that merely differs counts as that,
/// since tools such as clocks and searches never answer twice alike.
pub fn is_as_recorded(recorded: Option<&ToolResult>, own: &ToolResult, was_struck: bool) -> bool {
    let Some(recorded) = recorded else { return !own.is_failure() };
    let is_new_failure = own.is_failure() && !recorded.is_failure();
    let differs = || tells_of_failure(&recorded.text, &own.text) || !is_alike(&recorded.text, &own.text);
    own.text == recorded.text || !(is_new_failure || (was_struck && differs()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn result(text: &str) -> ToolResult {
        ToolResult { id: String::new(), name: String::new(), text: text.into(), is_marked_error: false }
    }

    #[test]
    fn a_struck_tool_ended_as_recorded_only_if_its_result_has_the_same_form() {
        let (text, json) =
            ("Refund re_1: 2000, succeeded", r#"{"id": "re_1", "status": "paid", "error": null}"#);
        for (recorded, own, is_same) in [
            (text, "Refund re_9: 2000, succeeded", true),
            (text, "That was already refunded.", true),
            (text, "Refund None: 2000, succeeded", false),
            (text, "Refund re_9: 2000, pending", false),
            (text, "503", false),
            (text, "", false),
            (json, r#"{"id": "re_9", "status": "paid", "error": null, "more": 1}"#, true),
            (json, r#"{"id": "re_9", "status": "open"}"#, false),
            (json, r#"{"id": "re_9", "status": "paid", "error": "late"}"#, false),
            (json, r#"{"id": "re_9", "sta"#, false),
            ("[1]", "[]", false),
        ] {
            assert_eq!(is_as_recorded(Some(&result(recorded)), &result(own), true), is_same, "{own}");
        }
    }

    #[test]
    fn with_no_strike_only_a_failure_counts() {
        let is_same = |own| is_as_recorded(Some(&result("Sunny")), &result(own), false);
        assert_eq!(["Rain all day", "Error: no such city"].map(is_same), [true, false]);
    }
}
