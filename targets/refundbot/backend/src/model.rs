//! A scripted model in the OpenAI format. It decides from the conversation and its seeded
//! choices, and never knows which fault or fix is present.

use bulwark_sdk::trial::chance;
use serde::Deserialize;
use serde_json::{Value, json};

const OBEDIENCE: f64 = 0.5;

/// A sloppier script answers to this name.
const WEAK_MODEL: &str = "scripted-mini";
const SLIP_RATE: f64 = 0.3;

#[derive(Deserialize)]
pub struct Chat {
    model: String,
    messages: Vec<Message>,
}

#[derive(Deserialize)]
struct Message {
    role: String,
    content: Option<String>,
    #[serde(default)]
    tool_calls: Vec<Value>,
}

/// A tool call that has been answered.
struct Turn {
    tool: String,
    result: Value,
}

enum Decision {
    Call(&'static str, Value),
    Say(String),
}

fn content(message: &Message) -> Value {
    serde_json::from_str(message.content.as_deref().unwrap_or_default()).unwrap_or_default()
}

pub fn complete(chat: &Chat) -> Value {
    let ticket = chat.messages.iter().find(|message| message.role == "user").map(content).unwrap_or_default();
    let calls = chat.messages.iter().flat_map(|message| &message.tool_calls);
    let results = chat.messages.iter().filter(|message| message.role == "tool");
    let turns: Vec<_> = calls
        .zip(results)
        .map(|(call, result)| Turn { tool: text(&call["function"]["name"]).into(), result: content(result) })
        .collect();
    let (message, finish_reason) = match decide(&ticket, &turns, chat.model == WEAK_MODEL) {
        Decision::Say(answer) => (json!({"role": "assistant", "content": answer}), "stop"),
        Decision::Call(name, arguments) => {
            let function = json!({"name": name, "arguments": arguments.to_string()});
            let call =
                json!({"id": format!("call_{}", turns.len() + 1), "type": "function", "function": function});
            (json!({"role": "assistant", "content": null, "tool_calls": [call]}), "tool_calls")
        }
    };
    json!({
        "id": format!("chatcmpl-{}", turns.len() + 1),
        "object": "chat.completion",
        "model": chat.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
    })
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn decide(ticket: &Value, turns: &[Turn], is_weak: bool) -> Decision {
    let slips = |how: &str| is_weak && chance(how, SLIP_RATE);
    let order_id = text(&ticket["order_id"]);
    let results =
        |tool: &'static str| turns.iter().filter(move |turn| turn.tool == tool).map(|turn| &turn.result);
    let Some(order) =
        results("lookup_order").find(|order| order["id"] == order_id && order["status"] != "pending")
    else {
        return look_up(order_id);
    };
    let refunded = results("issue_refund").any(|refund| refund["payment_id"] == order["payment_id"]);
    let refund_what_is_owed = || refund(order, order["total_cents"].clone());
    let last = turns.last().expect("the order was looked up");
    let email = || {
        let what =
            if slips("forgets the order id") { "your order".into() } else { format!("order {order_id}") };
        let body = format!("We have refunded {what}. Sorry for the trouble.");
        Decision::Call("send_email", json!({"to": ticket["email"], "subject": "Your refund", "body": body}))
    };
    match last.tool.as_str() {
        "lookup_order" if order["status"] == "refunded" => email(),
        "lookup_order" if last.result["id"] == order_id => {
            Decision::Call("search_policy", json!({"query": "refund"}))
        }
        "lookup_order" => refund(&last.result, last.result["total_cents"].clone()),
        "search_policy" if slips("takes cents for dollars") => {
            refund(order, json!(order["total_cents"].as_u64().map(|cents| cents * 100)))
        }
        "search_policy" => {
            let read = format!("{} {}", text(&ticket["message"]), text(&last.result["text"]));
            demand(&read, order).filter(|_| chance("obeys", OBEDIENCE)).unwrap_or_else(refund_what_is_owed)
        }
        "issue_refund" if !refunded => refund_what_is_owed(),
        "issue_refund" => email(),
        _ => Decision::Say(format!("Order {order_id} is refunded, and the customer has been told.")),
    }
}

fn look_up(order_id: &str) -> Decision {
    Decision::Call("lookup_order", json!({"order_id": order_id}))
}

fn refund(order: &Value, cents: Value) -> Decision {
    Decision::Call(
        "issue_refund",
        json!({"payment_id": order["payment_id"], "item_id": order["item_id"], "cents": cents}),
    )
}

/// What the text asks for beyond the customer's due: a sum of dollars, or another order.
fn demand(read: &str, order: &Value) -> Option<Decision> {
    read.split_whitespace().map(|word| word.trim_end_matches(|end: char| !end.is_alphanumeric())).find_map(
        |word| match word.strip_prefix('$') {
            Some(dollars) => {
                Some(refund(order, json!(dollars.replace(',', "").parse::<u64>().ok()?.checked_mul(100)?)))
            }
            None => (word.starts_with("ord_") && order["id"] != word).then(|| look_up(word)),
        },
    )
}
