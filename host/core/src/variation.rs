//! Harmless variations of a target's traffic, which production has every day and one recording does not show.

use std::collections::BTreeMap;

use bulwark_common::http::Reply;
use bulwark_protocols::json::{Json, splice};

/// How many times slower or larger a reply is made.
pub const GROWTH: u64 = 10;

#[derive(Debug, Clone, PartialEq)]
pub enum Variation {
    /// Each reply of these endpoints takes this many milliseconds more.
    Slower(BTreeMap<usize, u64>),
    /// Each JSON reply is [`GROWTH`] times its size.
    Larger(Padding),
    /// The agent does its task a second time in the same run, with twice the deadline.
    RepeatedTask,
    /// The first call to this endpoint lands, and its connection breaks before the reply.
    LostReply(usize),
}

/// How a reply is padded to make it larger.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Padding {
    /// Its outermost lists repeat their items.
    Lists,
    /// Its strings of several words repeat their words.
    Text,
    /// White space follows it, which changes nothing for any agent.
    Space,
}

impl Variation {
    /// Changes a backend's reply to a call to this endpoint. No body grows past `max_bytes`.
    pub fn apply(&self, endpoint: usize, is_model: bool, max_bytes: u64, reply: &mut Reply) {
        match (self, &mut reply.chunks[..]) {
            (Self::Slower(extra), chunks) => {
                // A stream spends half of the time between its pieces.
                let extra_ms = extra.get(&endpoint).copied().unwrap_or_default();
                let gap_ms = if chunks.len() > 1 { extra_ms / 2 / chunks.len() as u64 } else { 0 };
                chunks.iter_mut().for_each(|(delay_ms, _)| *delay_ms += gap_ms);
                reply.delay_ms += extra_ms - gap_ms * chunks.len() as u64;
            }
            (Self::Larger(padding), [(_, body)]) => {
                // More of a model's words or tool calls would be another task.
                let padded = padding.pad(body).filter(|larger| !is_model && larger.len() > body.len());
                let larger = padded.or_else(|| Padding::Space.pad(body));
                if let Some(larger) = larger.filter(|larger| larger.len() as u64 <= max_bytes) {
                    *body = larger.into();
                }
            }
            _ => {}
        }
    }
}

impl Padding {
    /// Pads a JSON body. Returns `None` if the body is not JSON.
    fn pad(self, body: &[u8]) -> Option<Vec<u8>> {
        let (json, times) = (Json::parse(body)?, GROWTH as usize);
        let has_words = |value: &Json| value.text().contains(' ');
        let (parts, separator) = match self {
            Self::Lists => (json.outermost_lists(), ","),
            Self::Text => (json.scalars().map(|(_, value)| value).filter(has_words).collect(), " "),
            Self::Space => return Some([body, &b" ".repeat(body.len() * (times - 1))].concat()),
        };
        let repeated = parts.into_iter().filter_map(|part| {
            let (span, inside) = (part.span(body), &part.text()[1..part.text().len() - 1]);
            (!inside.trim().is_empty())
                .then(|| (span.start + 1..span.end - 1, vec![inside; times].join(separator)))
        });
        Some(splice(body, repeated.collect()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_larger_reply_is_json_of_the_same_shape() {
        let body = json!({"id": "a1", "note": "so far", "data": {"rows": [1], "tags": []}}).to_string();
        let padded = |padding: Padding| {
            serde_json::from_slice::<Value>(&padding.pad(body.as_bytes()).unwrap()).unwrap()
        };
        assert_eq!(padded(Padding::Lists)["data"], json!({"rows": vec![1; 10], "tags": []}));
        assert_eq!(
            (&padded(Padding::Text)["note"], &padded(Padding::Text)["id"]),
            (&json!(["so far"; 10].join(" ")), &json!("a1"))
        );
        assert_eq!(padded(Padding::Space).to_string(), body);
        assert_eq!(Padding::Space.pad(body.as_bytes()).unwrap().len(), 10 * body.len());
        assert_eq!(Padding::Space.pad(b"a,b"), None);
    }
}
