//! Makes a model's reply hold its first tool call twice.

use bulwark_protocols::model::{Completion, ReplyDetails, ToolCall, reported_or_estimated, requested_model};
use bulwark_sdk::http::Request;

/// Returns the chunks of the new reply, or `None` if the body is not a model's reply with a tool call.
pub fn duplicate(request: &Request, body: &[u8], unix_ms: u64) -> Option<Vec<Vec<u8>>> {
    let (mut completion, format) = Completion::read(body)?;
    let first = completion.calls.first()?.clone();
    // Frameworks run a call once for each id. The length stays, since some APIs check it.
    let mut id = first.id.clone();
    if let Some(last) = id.pop() {
        let is_free = |new: &char| completion.calls.iter().all(|call| call.id != format!("{id}{new}"));
        id.push(('a'..='z').rev().find(is_free).unwrap_or(last));
    }
    completion.calls.insert(1, ToolCall { id, ..first });
    let fields = serde_json::from_slice(&request.body).unwrap_or_default();
    let details = ReplyDetails {
        id: "duplicated",
        model: requested_model(&fields, &request.path).unwrap_or_default(),
        unix_s: unix_ms / 1_000,
        tokens: reported_or_estimated(&request.body, body),
    };
    Some(format.write(&completion, &details))
}
