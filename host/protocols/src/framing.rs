//! The ways in which a stream is divided into events.

use serde_json::{Deserializer, Value, json};

use crate::aws_events::{self, Frame};
use crate::sse;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Framing {
    Sse,
    /// A JSON document on each line, as Ollama sends.
    Lines,
    /// One JSON list whose items arrive in turn, as Gemini sends without `alt=sse`.
    List,
    Aws,
}

impl Framing {
    /// Returns the framing that a content type declares.
    pub fn of(content_type: &str) -> Option<Self> {
        let content_type = content_type.to_ascii_lowercase();
        let mut declared = [Self::Sse, Self::Lines, Self::Aws].into_iter();
        declared.find(|framing| content_type.starts_with(framing.content_type()))
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Sse => sse::CONTENT_TYPE,
            Self::Lines => "application/x-ndjson",
            Self::List => "application/json",
            Self::Aws => aws_events::CONTENT_TYPE,
        }
    }
}

/// Parses JSON documents that follow one another, with or without commas, up to the first that is cut.
fn documents(mut rest: &[u8]) -> Vec<Value> {
    let mut found = Vec::new();
    loop {
        let mut parser = Deserializer::from_slice(rest).into_iter();
        let Some(Ok(document)) = parser.next() else { return found };
        found.push(document);
        rest = rest[parser.byte_offset()..].trim_ascii_start();
        rest = rest.strip_prefix(b",").unwrap_or(rest);
    }
}

/// Reads the events of a body that may be cut short. A body that is one JSON object has no framing.
/// Data that is not JSON, such as `[DONE]`, is given as a string.
pub fn read_events(body: &[u8]) -> (Option<Framing>, Vec<Value>) {
    let parse = |data: &[u8]| {
        serde_json::from_slice(data).unwrap_or_else(|_| String::from_utf8_lossy(data).trim().into())
    };
    match body.trim_ascii_start() {
        [b'[', items @ ..] => (Some(Framing::List), documents(items)),
        [b'{', ..] => {
            let events = documents(body);
            ((events.len() > 1).then_some(Framing::Lines), events)
        }
        [0, ..] => {
            let (mut rest, mut events) = (body, Vec::new());
            while let Some(frame) = Frame::read(&mut rest) {
                let event = parse(frame.event().as_bytes());
                events.push(if frame.is_exception() { json!({"error": event}) } else { event });
            }
            (Some(Framing::Aws), events)
        }
        _ => (Some(Framing::Sse), sse::data_lines(body).map(parse).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_framing_gives_the_events_that_arrived_whole() {
        let frames = [aws_events::encode("a", "{}"), aws_events::encode("b", "{}"), vec![0, 0, 1]].concat();
        for (body, framing) in [
            (&b"data: {}\n\nevent: b\ndata: {}\n\n"[..], Framing::Sse),
            (b"{}\n{}\n{\"cut", Framing::Lines),
            (b"[{}\r\n,\r\n{}, {\"cut", Framing::List),
            (&frames, Framing::Aws),
        ] {
            assert_eq!(read_events(body), (Some(framing), vec![json!({}); 2]));
        }
        assert_eq!(read_events(b" {\n}\n"), (None, vec![json!({})]));
    }
}
