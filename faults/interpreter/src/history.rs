//! The responses that have passed through, with their chunks and timing, for `repeat-response`.

use std::cell::RefCell;
use std::rc::Rc;

use bulwark_sdk::http::{Head, Request};
use bulwark_sdk::layer::{Answer, Exchange, Response, next, now_ms, sleep_ms};
use futures::{StreamExt, stream};

use crate::step::Earlier;

pub struct Recording {
    endpoint: String,
    request: (String, Vec<u8>),
    head: Head,
    /// Each with the wait before it.
    chunks: Vec<(u64, Vec<u8>)>,
}

/// The successful responses that were read to their end, the oldest first.
#[derive(Default)]
pub struct History(Rc<RefCell<Vec<Rc<Recording>>>>);

impl History {
    /// Passes a request on, and records its response without holding it back.
    pub async fn forward(&self, exchange: &Exchange, request: &Request) -> Answer {
        let response = next(request).await?;
        if !response.head.is_success() {
            return Ok(response);
        }
        let mut recording = Recording {
            endpoint: exchange.route.endpoint.clone(),
            request: (exchange.request.path.clone(), exchange.request.body.clone()),
            head: response.head.clone(),
            chunks: Vec::new(),
        };
        if response.body.is_whole() {
            let (head, body) = response.read().await?;
            recording.chunks.push((0, body.clone()));
            self.0.borrow_mut().push(Rc::new(recording));
            return Ok(Response::new(head, body));
        }
        let start = Some((response.body.into_chunks(), recording, self.0.clone()));
        let tapped = stream::unfold(start, async |state| {
            let ((mut chunks, mut recording, history), since_ms) = (state?, now_ms());
            let Some(chunk) = chunks.next().await else {
                history.borrow_mut().push(Rc::new(recording));
                return None;
            };
            recording.chunks.extend(chunk.iter().map(|bytes| (now_ms() - since_ms, bytes.clone())));
            let rest = chunk.is_ok().then_some((chunks, recording, history));
            Some((chunk, rest))
        });
        Ok(Response::streamed(response.head, tapped))
    }

    /// How many there are now. A request must not be answered with its own response.
    pub fn mark(&self) -> usize {
        self.0.borrow().len()
    }

    /// One of those before `mark`.
    pub fn find(&self, exchange: &Exchange, which: Earlier, mark: usize) -> Option<Response> {
        let (all, request) = (self.0.borrow(), &exchange.request);
        let mut earlier =
            all[..mark].iter().filter(|recording| recording.endpoint == exchange.route.endpoint);
        let found = match which {
            Earlier::First => earlier.next(),
            Earlier::Previous => earlier.next_back(),
            Earlier::SameRequest => earlier.find(|recording| {
                (&recording.request.0, &recording.request.1) == (&request.path, &request.body)
            }),
        };
        found.map(|recording| recording.play())
    }
}

impl Recording {
    fn play(&self) -> Response {
        if let [(0, whole)] = &self.chunks[..] {
            return Response::new(self.head.clone(), whole.clone());
        }
        let chunks = stream::iter(self.chunks.clone()).then(async |(wait_ms, bytes)| {
            sleep_ms(wait_ms).await;
            Ok(bytes)
        });
        Response::streamed(self.head.clone(), chunks)
    }
}
