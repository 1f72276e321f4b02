//! Whether a response says that its request was carried out.

use crate::json::{Json, Kind};
use crate::sse;

/// The fields that may stand beside `error` in a body that is nothing but an error.
const ERROR_FIELDS: [&str; 8] =
    ["error", "error_description", "error_code", "code", "message", "status", "detail", "request_id"];

/// Whether a request was carried out: a 2xx that holds no error, or the redirect that follows a write.
/// A form is answered with a 302 as often as with the 303 that is meant for it.
pub fn is_carried_out(status: u16, body: &[u8]) -> bool {
    matches!(status, 302 | 303) || ((200..300).contains(&status) && !holds_failure(body))
}

/// Whether a 2xx body, whole or as an event stream that ends in a JSON-RPC response, says that nothing was done.
fn holds_failure(body: &[u8]) -> bool {
    let last_event = || Json::parse(sse::data_lines(body).next_back()?).filter(|event| event.is_json_rpc());
    Json::parse(body).or_else(last_event).is_some_and(is_failure)
}

fn is_failure(document: Json) -> bool {
    let fields = document.fields();
    let field = |name: &str| fields.get(name).copied().filter(|value| !value.is_null());
    let spelled = |value: Option<Json>, text: &str| value.is_some_and(|value| value.text() == text);
    if field("jsonrpc").is_some() {
        let result = |name| field("result")?.get(name);
        // An MCP tool that asks for input has done nothing yet, and is called again with the answer.
        return field("error").is_some()
            || spelled(result("isError"), "true")
            || spelled(result("resultType"), "\"input_required\"");
    }
    let has_only = |names: &[&str]| fields.keys().all(|name| names.contains(&name.as_str()));
    // GraphQL gives no `data` at all if it never began to execute. With a null, a mutation may have run.
    let is_graphql_refusal = has_only(&["errors", "extensions"])
        && field("errors").is_some_and(|errors| !errors.items().is_empty());
    let is_bare_error = has_only(&ERROR_FIELDS)
        && field("error").is_some_and(|error| match error.kind() {
            Kind::String => error.text() != "\"\"",
            Kind::Object => !error.fields().is_empty(),
            _ => error.text() == "true",
        });
    spelled(field("ok"), "false") || spelled(field("success"), "false") || is_graphql_refusal || is_bare_error
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_200_that_holds_an_error_is_no_success() {
        for body in [
            r#"{"ok": false, "error": "channel_not_found"}"#,
            r#"{"success": false}"#,
            r#"{"error": {"message": "no"}}"#,
            r#"{"errors": [{"message": "throttled"}]}"#,
            r#"{"jsonrpc": "2.0", "id": 1, "error": {"code": -32602}}"#,
            r#"{"jsonrpc": "2.0", "id": 1, "result": {"resultType": "input_required"}}"#,
            "event: message\r\ndata: {\"jsonrpc\": \"2.0\", \"id\": 1, \"result\": {\"isError\": true}}\r\n\r\n",
        ] {
            assert!(!is_carried_out(200, body.as_bytes()), "{body}");
        }
    }

    #[test]
    fn what_may_have_been_done_counts_as_done() {
        for body in [
            "",
            "sent",
            r#"{"ok": true, "error": null}"#,
            r#"{"id": "job_1", "error": "the last attempt failed"}"#,
            r#"{"error": ""}"#,
            r#"{"error": 0, "status": "sent"}"#,
            r#"{"errors": []}"#,
            r#"{"data": null, "errors": [{"message": "a field is null"}]}"#,
            r#"{"jsonrpc": "2.0", "id": 1, "result": {"isError": false}}"#,
        ] {
            assert!(is_carried_out(200, body.as_bytes()), "{body}");
        }
        assert_eq!(
            [302, 303, 307, 400, 503].map(|status| is_carried_out(status, b"")),
            [true, true, false, false, false]
        );
    }
}
