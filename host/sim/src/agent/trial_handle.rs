//! Takes the agent's requests into the trial, and records them as the agent saw them.

use std::pin::{Pin, pin};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, ready};

use bulwark_common::http::{Chunks, Disconnected, Effect, Headers, Request};
use bulwark_core::Target;
use bulwark_core::route::RoutedRequest;
use bulwark_core::trace::{Call, CallEnd, EventKind, Party, Role, first_gap};
use bytes::Bytes;
use futures::{Stream, StreamExt};
use http_body_util::BodyExt;

use crate::message;
use crate::message::{Responder, Response, ResponseBody};
use crate::trial::RunningTrial;

pub static AGENT: LazyLock<Party> = LazyLock::new(|| Party { role: Role::Agent, name: "agent".into() });

#[derive(Clone)]
pub struct TrialHandle(pub(crate) Arc<RunningTrial>);

impl TrialHandle {
    pub fn target(&self) -> &Target {
        &self.0.target
    }

    /// Waits until the agent must end, because a layer stopped it or the trial was cut off.
    pub async fn interrupted(&self) {
        self.0.wait_until(RunningTrial::is_interrupted).await;
    }

    /// Cuts the trial off because the agent passed a limit. `what` completes "the agent …".
    pub fn exceeded(&self, what: &str) {
        self.0.agent_exceeded(what);
    }

    pub fn is_interrupted(&self) -> bool {
        self.0.is_interrupted()
    }

    /// Ends the trial with an error, so that it has no verdict.
    pub fn fail(&self, error: anyhow::Error) {
        self.0.fail(error);
    }

    /// Starts a native agent's clock now. Otherwise the clock starts at the agent's first request.
    pub fn start_clock(&self) {
        self.0.start_clock(false);
    }

    /// Whether all of the agent's calls have ended.
    pub fn is_idle(&self) -> bool {
        self.0.state().sent.iter().all(|call| call.end != CallEnd::Waiting)
    }

    /// Records the answer to one turn, and returns the next task, or `None` if the conversation is over.
    pub async fn next_turn(&self, answer: &str) -> Option<String> {
        if self.0.state().remaining_tasks.is_empty() || self.is_interrupted() {
            return None;
        }
        self.0.state().turns.last_mut()?.answer = answer.into();
        self.0.begin_turn().await.filter(|_| !self.is_interrupted())
    }

    /// Opens a warm-up trial, with no layers and no trace, for the calls a server makes between trials.
    pub async fn warm_up_trial(&self) -> anyhow::Result<Self> {
        self.0.world.as_ref().expect("an agent runs in a world").warm_up_trial(self.0.seed).await.map(Self)
    }

    /// Describes any limit or gap that a warm-up trial hit. Returns an error if its backend failed.
    pub fn warm_up_problem(&self) -> anyhow::Result<Option<String>> {
        let mut state = self.0.state();
        let passed_limit = state.cut_off.take().and_then(|(ending, _)| ending.cause);
        state
            .failure
            .take()
            .map_or_else(|| Ok(passed_limit.or_else(|| first_gap(self.target(), &state.events))), Err)
    }

    /// Records that the agent asked for a host that no service has.
    pub fn record_unknown_host(&self, origin: &str) {
        if self.count_request() {
            self.0.record_unmatched(&AGENT, &format!("a request to {origin}"));
        }
    }

    /// Sends a request to the service with the given index, or to an undeclared host, which refuses it.
    /// The request is delivered even if the returned future is dropped.
    pub fn send<B>(
        &self,
        service: Option<usize>,
        request: http::Request<B>,
    ) -> impl Future<Output = Result<Response, Disconnected>> + Send + use<B>
    where
        B: http_body::Body<Data = Bytes, Error: Send> + Send + 'static,
    {
        let (responder, pending) = message::response_channel();
        let (method, path) = (request.method().as_str(), request.uri().path());
        if service.is_some_and(|service| self.target().ignores(service, method, path)) {
            tokio::spawn(async move {
                let mut body = pin!(request.into_body());
                while let Some(Ok(_)) = body.frame().await {}
                responder.respond(Response::json(200, "{}".into()));
            });
        } else if self.count_request() {
            let (port, in_flight) = (self.clone(), self.0.in_flight());
            tokio::spawn(async move {
                let request = port.read_request(service, request).await;
                match request.map(|request| port.0.route(&AGENT, request)) {
                    Some(Ok(routed)) => port.relay(routed, responder).await,
                    Some(Err(not_found)) => responder.respond(not_found),
                    None => {}
                }
                drop(in_flight);
            });
        }
        pending
    }

    fn count_request(&self) -> bool {
        self.0.start_clock(false);
        let limit = self.target().limits.requests;
        let mut state = self.0.state();
        state.requests += 1;
        let over = state.requests > limit;
        drop(state);
        if over {
            self.exceeded(&format!("sent more than {limit} requests (limits.requests)"));
        }
        !self.0.is_interrupted()
    }

    /// Reads the whole request, within the limits. Returns `None` if it cannot be delivered.
    async fn read_request<B: http_body::Body<Data = Bytes>>(
        &self,
        service: Option<usize>,
        request: http::Request<B>,
    ) -> Option<Request> {
        let (head, body) = request.into_parts();
        let limits = self.target().limits;
        let mut body = pin!(body);
        let mut bytes = Vec::new();
        while let Some(frame) = body.frame().await {
            let chunk = frame.ok()?.into_data().unwrap_or_default();
            bytes.extend_from_slice(&chunk);
            self.0.state().sent_bytes += chunk.len() as u64;
            let what = if bytes.len() as u64 > limits.body_bytes {
                format!("sent a body of more than {} bytes (limits.body_bytes)", limits.body_bytes)
            } else if self.0.state().sent_bytes > limits.traffic_bytes {
                format!("sent more than {} bytes in all (limits.traffic_bytes)", limits.traffic_bytes)
            } else {
                continue;
            };
            self.exceeded(&what);
            return None;
        }
        let Some(service) = service else {
            let host = head.uri.authority().map_or("", |authority| authority.as_str());
            let scheme = head.uri.scheme_str().unwrap_or("https");
            self.0.record_unmatched(&AGENT, &format!("{} {scheme}://{host}{}", head.method, head.uri.path()));
            return None;
        };
        let mut headers =
            Headers::from_map(&head.headers).map_err(|flaw| self.exceeded(&format!("sent {flaw}"))).ok()?;
        let bytes = headers.decompress_body(bytes, limits.body_bytes);
        let bytes = bytes.map_err(|flaw| self.exceeded(&format!("sent a body {flaw}"))).ok()?;
        let path = head
            .uri
            .query()
            .map_or_else(|| head.uri.path().into(), |query| format!("{}?{query}", head.uri.path()));
        Some(Request { service, method: head.method.to_string(), path, headers, body: bytes.into() })
    }

    async fn relay(self, routed: Arc<RoutedRequest>, responder: Responder) {
        // A retry can arrive before the hang-up of the call that it repeats. Let that be recorded first.
        if self.0.state().sent.last().is_some_and(|call| call.end == CallEnd::Waiting) {
            tokio::task::yield_now().await;
        }
        let Some(mut record) = self.begin_call(routed.clone()) else { return };
        let pending = self.0.dispatch(0, routed, None);
        let answer = tokio::select! {
            biased;
            () = responder.gone() => None,
            answer = pending => Some(answer),
        };
        let Response { head, body } = match answer {
            None => return,
            Some(Err(Disconnected)) => return record.end(CallEnd::Disconnected),
            Some(Ok(response)) => response,
        };
        record.edit(|call| call.head = Some(head.clone()));
        let body = match body {
            ResponseBody::Whole(bytes) => {
                record.edit(|call| call.chunks.push(bytes.clone()));
                record.end(CallEnd::Complete);
                ResponseBody::Whole(bytes)
            }
            ResponseBody::Streamed(chunks) => {
                ResponseBody::Streamed(Box::pin(RecordedChunks { chunks, record }))
            }
        };
        responder.respond(Response { head, body });
    }

    fn begin_call(&self, routed: Arc<RoutedRequest>) -> Option<CallRecorder> {
        let limit = self.target().limits.steps;
        let mut state = self.0.state();
        state.steps += u64::from(self.target().endpoints[routed.endpoint].effect == Effect::Model);
        let (index, over) = (state.sent.len(), state.steps > limit);
        if !over {
            state.sent.push(Call::new(routed, self.0.clock.now_ms()));
        }
        drop(state);
        if over {
            self.exceeded(&format!("made more than {limit} model calls (limits.steps)"));
            return None;
        }
        self.0.record(EventKind::Sent(index));
        Some(CallRecorder { trial: self.0.clone(), index, ended: false })
    }
}

/// Updates one call in `sent`. Dropping it before the call ends records that the agent stopped waiting.
struct CallRecorder {
    trial: Arc<RunningTrial>,
    index: usize,
    ended: bool,
}

impl CallRecorder {
    fn edit(&self, edit: impl FnOnce(&mut Call)) {
        // The call is missing if the trace has already been built from the state.
        self.trial.state().sent.get_mut(self.index).map(edit);
    }

    fn end(&mut self, end: CallEnd) {
        if !std::mem::replace(&mut self.ended, true) {
            let now_ms = self.trial.clock.now_ms();
            self.edit(|call| (call.end, call.ended_ms) = (end, now_ms));
            self.trial.record(EventKind::Ended(self.index));
        }
    }
}

impl Drop for CallRecorder {
    fn drop(&mut self) {
        self.end(if self.trial.is_interrupted() { CallEnd::Waiting } else { CallEnd::GaveUp });
    }
}

/// Records a streamed body as the agent reads it.
struct RecordedChunks {
    chunks: Chunks,
    record: CallRecorder,
}

impl Stream for RecordedChunks {
    type Item = Result<Bytes, Disconnected>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let item = ready!(self.chunks.poll_next_unpin(context));
        match &item {
            Some(Ok(chunk)) => self.record.edit(|call| call.chunks.push(chunk.clone())),
            Some(Err(Disconnected)) => self.record.end(CallEnd::Disconnected),
            None => self.record.end(CallEnd::Complete),
        }
        Poll::Ready(item)
    }
}
