//! The latest traffic, held in memory for the watchdog to fetch. It has no headers.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use bulwark_common::encoding::Decoder;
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
    fn buffer(&self) -> MutexGuard<'_, EventBuffer> {
        self.0.lock().expect("no holder panics")
    }

    pub fn begin(self: &Arc<Self>, run: &str, mut event: Value) -> PendingEvent {
        let mut buffer = self.buffer();
        buffer.begun += 1;
        (event["run"], event["order"]) = (run.into(), buffer.begun.into());
        PendingEvent { tap: self.clone(), event, decoder: None, body: Vec::new() }
    }

    /// Returns a page of events as JSON, starting at number `from`.
    pub fn page(&self, boot: &str, from: u64) -> String {
        let (buffer, mut bytes) = (self.buffer(), 0);
        let start = from.clamp(buffer.first, buffer.first + buffer.events.len() as u64);
        let fits = |event: &&String| {
            bytes += event.len();
            bytes - event.len() < PAGE_BYTES
        };
        let events: Vec<_> = buffer
            .events
            .range((start - buffer.first) as usize..)
            .take_while(fits)
            .map(String::as_str)
            .collect();
        let (next, lost) = (start + events.len() as u64, start.saturating_sub(from));
        format!(
            r#"{{"schema":{},"boot":{},"next":{next},"lost":{lost},"events":[{}]}}"#,
            bulwark_common::SCHEMA,
            json!(boot),
            events.join(",")
        )
    }
}

impl PendingEvent {
    pub fn record_head<B>(&mut self, response: &http::Response<B>) {
        self.event["status"] = response.status().as_u16().into();
        let encoding =
            response.headers().get(http::header::CONTENT_ENCODING).and_then(|value| value.to_str().ok());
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
        let (event, mut buffer) = (self.event.to_string(), self.tap.buffer());
        buffer.bytes += event.len();
        buffer.events.push_back(event);
        while buffer.bytes > MAX_TAP_TOTAL_BYTES && buffer.events.len() > 1 {
            buffer.bytes -= buffer.events.pop_front().map_or(0, |oldest| oldest.len());
            buffer.first += 1;
        }
    }
}
