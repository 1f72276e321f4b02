//! The latest traffic, held in memory for the watchdog to fetch. It has no headers.

use std::collections::VecDeque;
use std::sync::Arc;

use bulwark_common::SCHEMA;
use bulwark_common::encoding::Decoder;
use http::header::CONTENT_ENCODING;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::limits::{MAX_TAP_BODY_BYTES, MAX_TAP_TOTAL_BYTES};

/// A page of events ends once it has reached this size.
const PAGE_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct TrafficTap(Mutex<EventBuffer>);

#[derive(Default)]
struct EventBuffer {
    events: VecDeque<String>,
    bytes: usize,
    /// The number of the oldest event kept, which is also how many have been dropped.
    first: u64,
    begun: u64,
}

/// An event whose response is still coming. It is recorded when it is dropped, however the call ends.
pub struct PendingEvent {
    tap: Arc<TrafficTap>,
    event: Value,
    /// Decompresses the response, if it is compressed.
    decoder: Option<Decoder>,
    body: Vec<u8>,
}

impl TrafficTap {
    pub fn begin(self: &Arc<Self>, run: &str, mut event: Value) -> PendingEvent {
        let mut buffer = self.0.lock();
        buffer.begun += 1;
        (event["run"], event["order"]) = (run.into(), buffer.begun.into());
        PendingEvent { tap: self.clone(), event, decoder: None, body: Vec::new() }
    }

    /// Returns a page of events as JSON, starting at number `from`.
    pub fn page(&self, boot: &str, from: u64) -> String {
        let (buffer, mut bytes) = (self.0.lock(), 0);
        let start = from.clamp(buffer.first, buffer.first + buffer.events.len() as u64);
        let fits = |event: &&String| {
            bytes += event.len();
            bytes - event.len() < PAGE_BYTES
        };
        let unread = buffer.events.range((start - buffer.first) as usize..);
        let events = Vec::from_iter(unread.take_while(fits).map(String::as_str));
        let (next, lost) = (start + events.len() as u64, start.saturating_sub(from));
        // The events are JSON already, so they are not parsed and written again.
        let (boot, events) = (json!(boot), events.join(","));
        format!(r#"{{"schema":{SCHEMA},"boot":{boot},"next":{next},"lost":{lost},"events":[{events}]}}"#)
    }
}

impl PendingEvent {
    pub fn record_head<B>(&mut self, response: &http::Response<B>) {
        self.event["status"] = response.status().as_u16().into();
        let encoding = response.headers().get(CONTENT_ENCODING).and_then(|value| value.to_str().ok());
        self.decoder = encoding.and_then(|encoding| Decoder::new(encoding, MAX_TAP_TOTAL_BYTES as u64));
    }

    pub fn record_chunk(&mut self, chunk: &[u8]) {
        let decoder = self.decoder.as_mut().filter(|_| self.body.len() < MAX_TAP_BODY_BYTES);
        let plain = decoder.map(|decoder| decoder.push(chunk).unwrap_or_default());
        let chunk = plain.as_deref().unwrap_or(chunk);
        self.body.extend(&chunk[..chunk.len().min(MAX_TAP_BODY_BYTES - self.body.len())]);
    }
}

impl Drop for PendingEvent {
    fn drop(&mut self) {
        self.event["response"] = String::from_utf8_lossy(&self.body).into();
        let (event, mut buffer) = (self.event.to_string(), self.tap.0.lock());
        buffer.bytes += event.len();
        buffer.events.push_back(event);
        while buffer.bytes > MAX_TAP_TOTAL_BYTES && buffer.events.len() > 1 {
            buffer.bytes -= buffer.events.pop_front().map_or(0, |oldest| oldest.len());
            buffer.first += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn page(tap: &TrafficTap, from: u64) -> Value {
        serde_json::from_str(&tap.page("boot", from)).unwrap()
    }

    #[test]
    fn events_are_listed_as_they_end_and_numbered_as_they_began() {
        let tap = Arc::<TrafficTap>::default();
        let mut slow = tap.begin("a", json!({"endpoint": "refund"}));
        drop(tap.begin("b", json!({"task": "hi"})));
        slow.record_head(&http::Response::new(()));
        slow.record_chunk(b"do");
        slow.record_chunk(b"ne");
        drop(slow);
        let events = json!([
            {"run": "b", "order": 2, "task": "hi", "response": ""},
            {"run": "a", "order": 1, "endpoint": "refund", "status": 200, "response": "done"},
        ]);
        assert_eq!(
            page(&tap, 0),
            json!({"schema": SCHEMA, "boot": "boot", "next": 2, "lost": 0, "events": events})
        );
        assert_eq!(page(&tap, 1)["events"], json!([events[1]]));
        assert_eq!(
            page(&tap, 9),
            json!({"schema": SCHEMA, "boot": "boot", "next": 2, "lost": 0, "events": []})
        );
    }

    #[test]
    fn a_response_is_decompressed_and_cut_at_the_limit() {
        let (tap, plain, mut packed) =
            (Arc::<TrafficTap>::default(), vec![b'a'; MAX_TAP_BODY_BYTES + 9], Vec::new());
        flate2::read::GzEncoder::new(&plain[..], Default::default()).read_to_end(&mut packed).unwrap();
        let mut event = tap.begin("a", json!({}));
        event.record_head(&http::Response::builder().header(CONTENT_ENCODING, "gzip").body(()).unwrap());
        packed.chunks(100).for_each(|chunk| event.record_chunk(chunk));
        drop(event);
        assert!(page(&tap, 0)["events"][0]["response"] == "a".repeat(MAX_TAP_BODY_BYTES));
    }

    #[test]
    fn a_full_tap_drops_its_oldest_events_and_says_how_many() {
        let tap = Arc::<TrafficTap>::default();
        // Put in place directly, since writing this much JSON is slow without optimisation.
        let large = format!("\"{}\"", "a".repeat(PAGE_BYTES - 2));
        let count = MAX_TAP_TOTAL_BYTES / PAGE_BYTES;
        *tap.0.lock() = EventBuffer {
            events: vec![large; count].into(),
            bytes: MAX_TAP_TOTAL_BYTES,
            ..Default::default()
        };
        drop(tap.begin("a", json!({})));
        let first = page(&tap, 0);
        assert_eq!([&first["lost"], &first["next"]], [1, 2]);
        assert_eq!(page(&tap, count as u64)["events"][0]["run"], "a");
    }
}
