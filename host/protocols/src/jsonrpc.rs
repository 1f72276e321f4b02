//! JSON-RPC messages, as MCP and A2A send them.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::sse;

/// The method by which an MCP client calls a tool.
pub const TOOL_CALL: &str = "tools/call";

pub fn is_message(body: &Value) -> bool {
    body.get("jsonrpc").is_some()
}

pub fn is_tool_call(message: &Value) -> bool {
    message["method"] == TOOL_CALL
}

/// Removes a call's `id` and `_meta`, which differ on every retry. Any other body is left alone.
pub fn remove_attempt_fields(body: &mut Value) {
    if let Some(call) = body.as_object_mut().filter(|call| call.contains_key("jsonrpc")) {
        call.remove("id");
        if let Some(Value::Object(params)) = call.get_mut("params") {
            params.remove("_meta");
        }
    }
}

/// Gives this id to each response in a chunk, which is one message or some server-sent events.
pub fn with_id(chunk: &str, id: &Value) -> String {
    let replace_id = |message: &[u8]| {
        let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(message).ok()?;
        let is_response = !fields.contains_key("method");
        *fields.get_mut("id").filter(|_| is_response)? = to_raw_value(id).ok()?;
        serde_json::to_string(&fields).ok()
    };
    let line = |line: &str| {
        let data = sse::data(line.as_bytes()).and_then(replace_id);
        data.map_or(line.to_owned(), |data| format!("data: {data}\n"))
    };
    replace_id(chunk.as_bytes()).unwrap_or_else(|| chunk.split_inclusive('\n').map(line).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_response_gets_the_new_id() {
        assert_eq!(with_id(r#"{"result": 1.50, "id": 1}"#, &json!("a")), r#"{"id":"a","result":1.50}"#);
        let request = "data: {\"id\": 1, \"method\": \"ping\"}\n\n";
        let stream = with_id(&format!("{request}data: {{\"id\": 1}}\n\n"), &json!(7));
        assert_eq!(stream, format!("{request}data: {{\"id\":7}}\n\n"));
    }

    #[test]
    fn only_a_call_loses_its_id() {
        let mut bodies =
            [json!({"jsonrpc": "2.0", "id": 1, "params": {"_meta": 2, "a": 3}}), json!({"id": 1})];
        bodies.iter_mut().for_each(remove_attempt_fields);
        assert_eq!(bodies, [json!({"jsonrpc": "2.0", "params": {"a": 3}}), json!({"id": 1})]);
    }
}
