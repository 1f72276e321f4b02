//! Runs an agent against the real services, and records its traffic in memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, anyhow};
use bulwark_common::http::{Chunks, Disconnected, Effect, Head, Headers, Request, TimedResponse};
use bulwark_common::limits::MAX_IMPORT_BYTES;
use bulwark_core::Target;
use bulwark_core::cassette_file::{CapturedCall, RecordedRun};
use bulwark_core::trace::{Ending, Outcome};
use bulwark_http::client::HttpClient;
use bulwark_http::handler::{ProxyHandler, ResponseFuture, whole};
use bulwark_http::relay::BufferedBody;
use bulwark_http::{client, relay};
use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};
use tokio::sync::{RwLock, mpsc, watch};
use tokio::time::{Instant, timeout};

use crate::command;
use crate::launch::Launcher;
use crate::session::AgentSession;
use crate::worker::Worker;

/// The tool wrappers run the real tool themselves, and send a [`ToolReport`] here.
pub const RECORDER_HOST: &str = "recorder.invalid";
/// How long to wait, after the agent has ended, for calls that are still in flight.
const IN_FLIGHT_WAIT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub struct ToolReport {
    pub url: String,
    pub request: String,
    pub status: u16,
    pub response: String,
    pub latency_ms: u64,
    pub effect: Option<Effect>,
}

#[derive(Clone)]
struct Recorder(Arc<RecorderShared>);

struct RecorderShared {
    target: Arc<Target>,
    upstream: HttpClient,
    started: Instant,
    state: Mutex<RecorderState>,
    stop: watch::Sender<bool>,
    /// Each call in flight holds a read lock, so taking the write lock waits for them all.
    in_flight: RwLock<()>,
}

#[derive(Default)]
struct RecorderState {
    remaining_tasks: VecDeque<String>,
    /// The exchanges so far, each with the part of its response body that has arrived.
    exchanges: Vec<(CapturedCall, Vec<u8>)>,
    bytes: u64,
    problems: Vec<String>,
    exceeded: Option<String>,
    failure: Option<anyhow::Error>,
}

/// Records one task, given as its turns. There is no deadline, since cutting off a real run could do harm.
pub fn record(launcher: &Launcher, target: &Arc<Target>, turns: &[String]) -> Result<RecordedRun> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let recorder = Recorder(Arc::new(RecorderShared {
            target: target.clone(),
            upstream: HttpClient::new()?,
            started: Instant::now(),
            state: Mutex::new(RecorderState {
                remaining_tasks: turns[1..].iter().cloned().collect(),
                ..RecorderState::default()
            }),
            stop: watch::Sender::new(false),
            in_flight: RwLock::new(()),
        }));
        let (ending, from_ms) = recorder.run_agent(launcher, turns[0].clone()).await?;
        let ended_ms = recorder.now_ms();
        let _ = timeout(IN_FLIGHT_WAIT, recorder.0.in_flight.write()).await;
        let RecorderState { exchanges, mut problems, exceeded, failure, .. } =
            std::mem::take(&mut *recorder.state());
        failure.map_or(Ok(()), Err)?;
        let unpack = |(mut exchange, body): (CapturedCall, Vec<u8>)| {
            let body = exchange.response.head.headers.decompress_body(body, MAX_IMPORT_BYTES);
            let body = body.map_err(|flaw| problems.push(format!("{} sent a body {flaw}", exchange.origin)));
            exchange.response.body = body.ok()?.into();
            Some(exchange)
        };
        let mut exchanges: Vec<_> = exchanges.into_iter().filter_map(unpack).collect();
        exchanges.sort_by_key(|exchange| exchange.at_ms);
        let ending = exceeded.map(|cause| Ending::with_cause(Outcome::Limit, cause)).or(ending);
        let from_ms = from_ms.or(exchanges.first().map(|first| first.at_ms)).unwrap_or_default();
        Ok(RecordedRun {
            turns: turns.into(),
            ending: ending.ok_or_else(|| anyhow!("the agent ended for no known reason"))?,
            elapsed_ms: ended_ms.saturating_sub(from_ms),
            exchanges,
            problems,
        })
    })
}

impl Recorder {
    fn state(&self) -> MutexGuard<'_, RecorderState> {
        self.0.state.lock().expect("no holder panics")
    }

    fn now_ms(&self) -> u64 {
        self.0.started.elapsed().as_millis() as u64
    }

    /// Runs the agent. Returns how it ended and, for a server, the time at which it was given the task.
    async fn run_agent(&self, launcher: &Launcher, task: String) -> Result<(Option<Ending>, Option<u64>)> {
        let target = &self.0.target;
        let Some(server) = &target.agent.server else {
            return Ok((Some(command::run_turns(launcher, self, task).await?), None));
        };
        let (worker, limit_ms) = (Worker::start(launcher, target, server)?, target.limits.startup_ms);
        let late = |_| {
            let late = format!("the agent's server was not ready in {limit_ms} ms (limits.startup_ms)");
            server.origin.error(worker.with_error_line(launcher, late))
        };
        let prepared =
            timeout(Duration::from_millis(limit_ms), worker.prepare(launcher, self, server, false));
        tokio::select! {
            biased;
            () = self.interrupted() => return Ok((None, None)),
            prepared = prepared => prepared.map_err(late)??,
        }
        let from_ms = self.now_ms();
        Ok((worker.run_conversation(launcher, self, server, task).await?, Some(from_ms)))
    }

    /// Counts `bytes` against the recording's size limit, and returns whether it is still within it.
    fn count_bytes(&self, bytes: usize) -> bool {
        self.state().bytes += bytes as u64;
        let has_room = self.state().bytes <= MAX_IMPORT_BYTES;
        if !has_room {
            self.exceeded(&format!(
                "moved more than {} MiB, which is all that one recording holds",
                MAX_IMPORT_BYTES >> 20
            ));
        }
        has_room
    }

    /// Reads a request. Returns its origin, the copy to record, and the request to send.
    async fn read_request(
        &self,
        request: http::Request<Incoming>,
    ) -> Option<(String, Request, http::Request<client::RequestBody>)> {
        let (mut head, body) = request.into_parts();
        let BufferedBody::Whole(body) =
            BufferedBody::read(relay::chunks(body), MAX_IMPORT_BYTES).await.ok()?
        else {
            self.count_bytes(MAX_IMPORT_BYTES as usize + 1);
            return None;
        };
        let uri = head.uri.clone();
        let request = Request {
            service: 0,
            method: head.method.to_string(),
            path: uri.path_and_query()?.to_string(),
            headers: Headers::from_map(&head.headers).ok()?,
            body: body.clone(),
        };
        let origin = format!("{}://{}", uri.scheme()?, uri.authority()?);
        relay::retarget(&mut head, uri);
        self.count_bytes(body.len())
            .then(|| (origin, request, relay::with_body(head, BufferedBody::Whole(body))))
    }

    fn record_tool_call(&self, report: &[u8]) -> Option<()> {
        let ToolReport { url, request, status, response, latency_ms, effect } =
            serde_json::from_slice(report).ok()?;
        let (url, headers) = (url::Url::parse(&url).ok()?, Headers::content_type("application/json"));
        let exchange = CapturedCall {
            origin: url.origin().ascii_serialization(),
            request: Request {
                service: 0,
                method: "POST".into(),
                path: url.path().into(),
                headers: headers.clone(),
                body: request.into(),
            },
            response: TimedResponse {
                head: Head::new(status, headers.fields().into()).ok()?,
                body: Bytes::new(),
                latency_ms,
                body_ms: 0,
            },
            at_ms: self.now_ms().saturating_sub(latency_ms),
            effect,
        };
        self.state().exchanges.push((exchange, response.into()));
        Some(())
    }

    /// Relays and records one call. It reads the whole response even if the agent hangs up: the call is real.
    async fn relay(
        self,
        request: http::Request<Incoming>,
        respond: tokio::sync::oneshot::Sender<http::Response<Chunks>>,
    ) {
        let _in_flight = self.0.in_flight.read().await;
        let Some((origin, mut request, outgoing)) = self.read_request(request).await else { return };
        if origin == format!("http://{RECORDER_HOST}") {
            let status = self.record_tool_call(&request.body).map_or(400, |()| 200);
            return drop(respond.send(whole(status, String::new())));
        }
        let at_ms = self.now_ms();
        let (response, mut frames) = match relay::send(&self.0.upstream, outgoing).await {
            Ok(response) => response.into_parts(),
            Err(cause) => {
                let problem = format!("cannot reach {origin}: {cause}");
                self.state().problems.push(problem.clone());
                return drop(respond.send(whole(502, format!("Bulwark {problem}"))));
            }
        };
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let head = client::head_of(&response).map_err(|flaw| match response.status.is_informational() {
            true => format!("a WebSocket to {origin} was passed on, and is not recorded"),
            false => format!("a call to {origin} is not recorded, since {flaw}"),
        });
        let mut head = match head {
            Ok(head) => head,
            Err(problem) => {
                self.state().problems.push(problem);
                return drop(respond.send(http::Response::from_parts(response, relay::chunks(frames))));
            }
        };
        let length = response.headers.get(http::header::CONTENT_LENGTH).filter(|_| request.method == "HEAD");
        length
            .and_then(|length| length.to_str().ok())
            .iter()
            .for_each(|length| head.headers.set_head_length(length));
        let relayed = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        let _ = respond.send(http::Response::from_parts(response, relayed.boxed()));

        request.body = request
            .headers
            .decompress_body(request.body.to_vec(), MAX_IMPORT_BYTES)
            .map_or(request.body, Bytes::from);
        let timed = TimedResponse { head, body: Bytes::new(), latency_ms: self.now_ms() - at_ms, body_ms: 0 };
        let index = self.state().exchanges.len();
        self.state().exchanges.push((
            CapturedCall { origin: origin.clone(), request, response: timed, at_ms, effect: None },
            Vec::new(),
        ));
        while let Some(frame) = frames.frame().await {
            let chunk = frame.map(|frame| frame.into_data().unwrap_or_default()).map_err(|error| {
                self.state()
                    .problems
                    .push(format!("a response from {origin} was cut: {}", client::root_cause(error)));
                Disconnected
            });
            let _ = sender.send(chunk.clone());
            let Some(chunk) = chunk.ok().filter(|chunk| self.count_bytes(chunk.len())) else { return };
            let now_ms = self.now_ms();
            if let Some((exchange, body)) = self.state().exchanges.get_mut(index) {
                body.extend(chunk);
                exchange.response.body_ms = now_ms - at_ms - exchange.response.latency_ms;
            }
        }
    }
}

impl ProxyHandler for Recorder {
    fn refuse_tunnel(&self, _: &http::Uri) -> Option<ResponseFuture> {
        None
    }

    fn answer(&self, _: Option<usize>, request: http::Request<Incoming>) -> ResponseFuture {
        let (respond, response) = tokio::sync::oneshot::channel();
        tokio::spawn(self.clone().relay(request, respond));
        response.map(|response| response.map_err(|_| Disconnected)).boxed()
    }

    fn is_interrupted(&self) -> bool {
        *self.0.stop.borrow()
    }

    fn exceeded(&self, what: &str) {
        self.state().exceeded.get_or_insert(format!("the agent {what}"));
        self.0.stop.send_replace(true);
    }

    fn fail(&self, error: anyhow::Error) {
        self.state().failure.get_or_insert(error);
        self.0.stop.send_replace(true);
    }
}

impl AgentSession for Recorder {
    fn target(&self) -> &Target {
        &self.0.target
    }

    async fn interrupted(&self) {
        let _ = self.0.stop.subscribe().wait_for(|stop| *stop).await;
    }

    async fn next_turn(&self, _: &str) -> Option<String> {
        self.state().remaining_tasks.pop_front().filter(|_| !self.is_interrupted())
    }
}
