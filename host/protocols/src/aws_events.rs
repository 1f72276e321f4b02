//! Reads and writes the binary frames of AWS's event streams, which Bedrock answers in.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

pub const CONTENT_TYPE: &str = "application/vnd.amazon.eventstream";

/// The size of a frame's prelude: two lengths and their checksum.
const PRELUDE_BYTES: usize = 12;
const CHECKSUM_BYTES: usize = 4;
/// The tag of a header whose value is a string.
const STRING_TAG: u8 = 7;

pub struct Frame<'a> {
    headers: &'a [u8],
    payload: &'a str,
    /// The model's event as (base64, decoded text), if the payload wraps it in base64.
    wrapped: Option<(String, String)>,
}

fn length_at(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// Returns the size that the frame at the start of `bytes` has once it is whole.
pub fn frame_size(bytes: &[u8]) -> Option<usize> {
    length_at(bytes, 0)
}

fn assemble(headers: &[u8], payload: &str) -> Vec<u8> {
    let total = PRELUDE_BYTES + headers.len() + payload.len() + CHECKSUM_BYTES;
    let summed = |bytes: Vec<u8>| [&bytes[..], &crc32fast::hash(&bytes).to_be_bytes()].concat();
    let prelude = summed([total, headers.len()].map(|length| (length as u32).to_be_bytes()).concat());
    summed([&prelude, headers, payload.as_bytes()].concat())
}

/// Writes one frame. A name that ends in `Exception` makes it an error, which SDKs raise.
pub fn encode(name: &str, payload: &str) -> Vec<u8> {
    let (name_key, kind) =
        if name.ends_with("Exception") { (":exception-type", "exception") } else { (":event-type", "event") };
    let header = |(key, value): (&str, &str)| {
        let length = (value.len() as u16).to_be_bytes();
        [&[key.len() as u8], key.as_bytes(), &[STRING_TAG], &length, value.as_bytes()].concat()
    };
    let headers = [(name_key, name), (":content-type", "application/json"), (":message-type", kind)];
    assemble(&headers.map(header).concat(), payload)
}

/// Writes the frame in which `InvokeModelWithResponseStream` passes on one of a model's own events.
pub fn encode_wrapped(event: &str) -> Vec<u8> {
    encode("chunk", &format!(r#"{{"bytes":"{}"}}"#, BASE64_STANDARD.encode(event)))
}

impl<'a> Frame<'a> {
    /// Parses the first frame of `body`, and advances `body` past it. Its payload must be text.
    pub fn read(body: &mut &'a [u8]) -> Option<Self> {
        let (total, headers) = (length_at(body, 0)?, length_at(body, 4)?);
        let inner = body.get(PRELUDE_BYTES..total.checked_sub(CHECKSUM_BYTES)?)?;
        let (headers, payload) = inner.split_at_checked(headers)?;
        let payload = str::from_utf8(payload).ok().filter(|payload| !payload.contains('\0'))?;
        *body = body.get(total..)?;
        let unwrap = || {
            let encoded = serde_json::from_str::<Value>(payload).ok()?["bytes"].as_str()?.to_owned();
            let event = String::from_utf8(BASE64_STANDARD.decode(&encoded).ok()?).ok()?;
            (!event.contains('\0')).then_some((encoded, event))
        };
        Some(Self { headers, payload, wrapped: unwrap() })
    }

    pub fn is_exception(&self) -> bool {
        let key = b":exception-type";
        self.headers.windows(key.len()).any(|window| window == key)
    }

    /// Returns the payload, or the event that it wraps.
    pub fn event(&self) -> &str {
        self.wrapped.as_ref().map_or(self.payload, |(_, event)| event)
    }

    /// Writes the frame again, with another event in it.
    pub fn with_event(&self, event: &str) -> Vec<u8> {
        let wrap =
            |(encoded, _): &(String, String)| self.payload.replace(encoded, &BASE64_STANDARD.encode(event));
        assemble(self.headers, &self.wrapped.as_ref().map_or_else(|| event.into(), wrap))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_read_back_up_to_one_that_is_cut() {
        let stream = [encode("messageStop", "{}"), encode_wrapped("[1]"), encode("throttlingException", "2")];
        let whole = stream.concat();
        let mut rest = &whole[..];
        let frames: Vec<_> = std::iter::from_fn(|| Frame::read(&mut rest)).collect();
        let read: Vec<_> = frames.iter().map(|frame| (frame.event(), frame.is_exception())).collect();
        assert_eq!(read, [("{}", false), ("[1]", false), ("2", true)]);
        assert_eq!(frames[1].with_event("[2]"), encode_wrapped("[2]"));
        assert!(Frame::read(&mut &stream[0][..stream[0].len() - 1]).is_none());
    }
}
