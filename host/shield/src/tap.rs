//! The latest traffic, held in memory for the watchdog to fetch. It has no headers.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use bulwark_common::coding::Decoder;
use bulwark_common::limits::{MAX_TAP_BYTES, MAX_TAPPED_BYTES};
use serde_json::{Value, json};

/// A page of events ends once it has reached this size.
const PAGE_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Tap(Mutex<Ring>);

#[derive(Default)]
struct Ring {
    events: VecDeque<String>,
    bytes: usize,
    /// The number of the oldest event kept, which is also how many have been dropped.
    first: u64,
    begun: u64,
}

/// An event whose response is still coming. It is recorded when it is dropped, however the call ends.
pub struct Pending {
    tap: Arc<Tap>,
    event: Value,
    /// Decompresses the response, if it is compressed.
    decoder: Option<Decoder>,
    body: Vec<u8>,
}

impl Tap {
    fn ring(&self) -> MutexGuard<'_, Ring> {
        self.0.lock().expect("no holder panics")
    }

    pub fn begin(self: &Arc<Self>, run: &str, mut event: Value) -> Pending {
        let mut ring = self.ring();
        ring.begun += 1;
        (event["run"], event["order"]) = (run.into(), ring.begun.into());
        Pending { tap: self.clone(), event, decoder: None, body: Vec::new() }
    }

    /// Returns a page of events as JSON, starting at number `from`.
    pub fn page(&self, boot: &str, from: u64) -> String {
        let (ring, mut bytes) = (self.ring(), 0);
        let start = from.clamp(ring.first, ring.first + ring.events.len() as u64);
        let fits = |event: &&String| {
            bytes += event.len();
            bytes - event.len() < PAGE_BYTES
        };
        let events: Vec<_> =
            ring.events.range((start - ring.first) as usize..).take_while(fits).map(String::as_str).collect();
        let (next, lost) = (start + events.len() as u64, start.saturating_sub(from));
        format!(
            r#"{{"schema":{},"boot":{},"next":{next},"lost":{lost},"events":[{}]}}"#,
            bulwark_common::SCHEMA,
            json!(boot),
            events.join(",")
        )
    }
}

impl Pending {
    pub fn hear_head<B>(&mut self, response: &http::Response<B>) {
        self.event["status"] = response.status().as_u16().into();
        let encoding =
            response.headers().get(http::header::CONTENT_ENCODING).and_then(|value| value.to_str().ok());
        self.decoder = encoding.and_then(|encoding| Decoder::new(encoding, MAX_TAP_BYTES as u64));
    }

    pub fn hear(&mut self, chunk: &[u8]) {
        let decoder = self.decoder.as_mut().filter(|_| self.body.len() < MAX_TAPPED_BYTES);
        let plain = decoder.map(|decoder| decoder.push(chunk).unwrap_or_default());
        let chunk = plain.as_deref().unwrap_or(chunk);
        self.body.extend(&chunk[..chunk.len().min(MAX_TAPPED_BYTES - self.body.len())]);
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.event["response"] = String::from_utf8_lossy(&self.body).into();
        let (event, mut ring) = (self.event.to_string(), self.tap.ring());
        ring.bytes += event.len();
        ring.events.push_back(event);
        while ring.bytes > MAX_TAP_BYTES && ring.events.len() > 1 {
            ring.bytes -= ring.events.pop_front().map_or(0, |oldest| oldest.len());
            ring.first += 1;
        }
    }
}
