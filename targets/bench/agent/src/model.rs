//! The scripted model: it looks the order up, refunds it, emails the customer and stops.
//! The backend includes this file too.

use serde_json::{Value, json};

pub fn decide(history: &Value) -> Value {
    let order = &history[0];
    match history.as_array().map_or(0, Vec::len) {
        0 => json!({"tool": "lookup", "args": {"order_id": "o1"}}),
        1 => json!({"tool": "refund", "args": {"order_id": "o1", "amount": order["total"]}}),
        2 => json!({"tool": "email", "args": {"to": order["email"], "body": "Refunded o1"}}),
        _ => json!({"answer": "done"}),
    }
}
