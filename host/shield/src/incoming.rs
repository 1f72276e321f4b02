//! The requests that come to an agent's server. Each begins a run, and is passed on with that run's id.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bulwark_common::http::{Disconnected, Headers, Request};
use bulwark_core::agent_server::AgentServer;
use bulwark_core::run::{RUN_HEADER, RunScope};
use bulwark_core::trace::{Ending, Outcome};
use bulwark_http::client::HttpClient;
use bulwark_http::relay::{self, BufferedBody};
use bulwark_http::{ProxyHandler, ProxyRequest, ProxyResponse, ResponseFuture, text_response};
use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HOST, TRANSFER_ENCODING};
use http::request::Parts;
use http::{HeaderValue, Uri};
use parking_lot::Mutex;
use serde_json::Value;
use uuid::Uuid;

use crate::api::ShieldApi;
use crate::layout::RequestLayout;
use crate::limits::MAX_SHIELD_CONNECTIONS;
use crate::refusal::{RefusalCode, ShieldReply, ShieldResult};
use crate::runs::{RunHandle, RunKind};

/// The ids of runs that have no task start with this. Such a run is opened when it first makes a call.
pub const NO_TASK_PREFIX: &str = "other-";
const FORWARDED_FOR: &str = "x-forwarded-for";

pub struct Incoming {
    pub api: Arc<ShieldApi>,
    pub layout: Option<RequestLayout>,
    /// The port on loopback that the agent's server listens on.
    pub port: u16,
    pub client: HttpClient,
    /// The id of each conversation's run, if a conversation is one run.
    pub conversations: Mutex<BTreeMap<String, String>>,
}

/// Tells the run that its request has been answered, or that its caller has gone, when it is dropped.
struct Answering(RunHandle);

impl Drop for Answering {
    fn drop(&mut self) {
        self.0.note_answered();
    }
}

fn plain_request(parts: &Parts, body: &Bytes, max_bytes: u64) -> Option<Request> {
    let mut headers = Headers::from_map(&parts.headers).ok()?;
    let body = headers.decompress_body(body.to_vec(), max_bytes).ok()?.into();
    Some(Request {
        method: parts.method.to_string(),
        path: parts.uri.path_and_query()?.to_string(),
        headers,
        body,
    })
}

/// Makes the response that gives the fixes' answer in place of the server's. `own` is the server's, if it gave one.
fn response_with_answer(server: &AgentServer, own: &str, answer: String) -> ProxyResponse {
    let (kind, body) =
        match server.answer.as_deref().and_then(|pointer| jsonptr::Pointer::parse(pointer).ok()) {
            None if serde_json::from_str::<Value>(&answer).is_ok() => ("application/json", answer),
            None => ("text/plain; charset=utf-8", answer),
            Some(pointer) => {
                let mut json = serde_json::from_str(own).unwrap_or_default();
                let is_text = pointer.resolve(&json).map_or(true, Value::is_string);
                let parsed = serde_json::from_str(&answer).ok().filter(|_| !is_text);
                let _ = pointer.assign(&mut json, parsed.unwrap_or(Value::from(answer)));
                ("application/json", Value::to_string(&json))
            }
        };
    let mut response = text_response(200, body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

impl Incoming {
    fn server(&self) -> &AgentServer {
        self.api.shield.target().agent.server.as_ref().expect("the agent is a server")
    }

    /// Sends a request to the agent's server, as part of the run with this id.
    async fn pass_on(&self, id: &str, mut parts: Parts, body: BufferedBody) -> ShieldResult<ProxyResponse> {
        let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
        let uri = format!("http://127.0.0.1:{}{path}", self.port).parse::<Uri>();
        let host = parts.headers.get(HOST).cloned();
        relay::retarget(
            &mut parts,
            uri.map_err(|_| RefusalCode::BAD_REQUEST.because("the request has an invalid path"))?,
        );
        host.map(|host| parts.headers.insert(HOST, host));
        parts.headers.insert(RUN_HEADER, HeaderValue::from_str(id).expect("an id fits in a header"));
        // The server sees every request come from loopback, so it must be told whose it is.
        if let Some(peer) = parts.extensions.get::<SocketAddr>() {
            let earlier = parts.headers.get_all(FORWARDED_FOR).iter().filter_map(|value| value.to_str().ok());
            let chain = Vec::from_iter(earlier.map(String::from).chain([peer.ip().to_string()])).join(", ");
            parts
                .headers
                .insert(FORWARDED_FOR, HeaderValue::from_str(&chain).expect("it was made of headers"));
        }
        let response = relay::send(&self.client, relay::with_body(parts, body)).await;
        let unreachable = |cause| {
            RefusalCode::AGENT_UNREACHABLE.because(format!("the agent's server did not answer: {cause}"))
        };
        Ok(response.map_err(unreachable)?.map(relay::chunks))
    }

    /// Opens a request's run, or finds its conversation's if that is one run.
    fn find_run(&self, task: Option<&str>, conversation: Option<&str>) -> ShieldResult<RunHandle> {
        let api = &self.api;
        let open = || api.open(None, task, conversation, RunKind::Request);
        let Some(name) = conversation.filter(|_| api.shield.target().agent.run == RunScope::Conversation)
        else {
            return open();
        };
        let mut ids = self.conversations.lock();
        if let Some(run) = ids.get(name).and_then(|id| api.runs.get(id).ok()) {
            return Ok(run);
        }
        if ids.len() > 2 * api.runs.count() {
            ids.retain(|_, id| api.runs.is_open(id));
        }
        open().inspect(|run| drop(ids.insert(name.into(), run.production.id().into())))
    }

    async fn serve(self: Arc<Self>, request: ProxyRequest) -> ShieldReply {
        let (api, (mut parts, body)) = (&self.api, request.into_parts());
        if api.is_draining.load(Relaxed) {
            return Err(RefusalCode::DRAINING.because("shield is shutting down"));
        }
        let layout =
            self.layout.as_ref().filter(|layout| layout.matches(parts.method.as_str(), parts.uri.path()));
        let Some(layout) = layout else {
            let id = format!("{NO_TASK_PREFIX}{}", Uuid::new_v4().simple());
            let is_empty = http_body::Body::is_end_stream(&body);
            let body = if is_empty {
                BufferedBody::Whole(Bytes::new())
            } else {
                BufferedBody::TooLong(relay::chunks(body))
            };
            return self.pass_on(&id, parts, body).await.map(Ok);
        };
        let max_bytes = api.shield.target().limits.body_bytes;
        let Ok(mut body) = BufferedBody::read(relay::chunks(body), max_bytes).await else {
            return Ok(Err(Disconnected));
        };
        let plain = if let BufferedBody::Whole(bytes) = &body {
            plain_request(&parts, bytes, max_bytes)
        } else {
            None
        };
        if plain.is_none() && api.fix_needing_task().is_some() {
            return Err(RefusalCode::TOO_LARGE
                .because("a fix needs the task, and the body is over limits.body_bytes"));
        }
        let conversation = plain.as_ref().and_then(|plain| layout.conversation(plain));
        let task = plain.as_ref().map(|plain| layout.task(plain));
        let run = Answering(self.find_run(task.as_deref(), conversation.as_deref())?);
        if let Some((plain, task)) = plain.zip(task) {
            match run.0.production.begin_turn(task.clone()).await {
                Ok(passed) if passed == task => {}
                Ok(passed) => {
                    relay::remove_headers(&mut parts.headers, |name| {
                        [CONTENT_LENGTH, CONTENT_ENCODING, TRANSFER_ENCODING].contains(name)
                    });
                    body = BufferedBody::Whole(layout.body_with_task(&plain, passed).into());
                }
                Err(_) => return self.conclude_halted(&run.0).await,
            }
        }
        if api.shield.fix_needing_outcome().is_some() {
            // This has a task of its own, so that a caller who hangs up cannot cut a hand-off short.
            let answered = tokio::spawn(async move { self.answer_through_fixes(&run.0, parts, body).await });
            return answered.await.unwrap_or(Ok(Err(Disconnected)));
        }
        let response = self.pass_on(run.0.production.id(), parts, body).await;
        let is_crash = response.as_ref().map_or(true, |response| response.status().is_server_error());
        api.shield
            .services
            .metrics
            .count_run(if is_crash { Outcome::Crashed } else { Outcome::Answered }.name());
        // The run counts as unanswered until the last chunk.
        Ok(Ok(response?.map(|chunks| chunks.inspect(move |_| _ = &run).boxed())))
    }

    /// Answers for a run that a fix has stopped.
    async fn conclude_halted(&self, run: &RunHandle) -> ShieldReply {
        let ending = run.conclude(Ending::with_cause(Outcome::Crashed, String::new())).await;
        match ending.cause {
            None => Ok(Ok(response_with_answer(self.server(), "", ending.answer))),
            Some(cause) => Err(RefusalCode::RUN_ENDED.because(cause)),
        }
    }

    /// Waits for the server's whole response, and passes it through the fixes as the run's outcome.
    async fn answer_through_fixes(&self, run: &RunHandle, parts: Parts, body: BufferedBody) -> ShieldReply {
        let max_bytes = self.api.shield.target().limits.output_bytes;
        let exchange = async {
            let (head, chunks) = self.pass_on(run.production.id(), parts, body).await?.into_parts();
            let cut = |_| RefusalCode::AGENT_UNREACHABLE.because("the agent's server broke the connection");
            ShieldResult::Ok((head, BufferedBody::read(chunks, max_bytes).await.map_err(cut)?))
        };
        let response = tokio::select! {
            biased;
            () = run.production.halted() => return self.conclude_halted(run).await,
            response = exchange => response,
        };
        let (own, text, response) = match response {
            Ok((head, BufferedBody::TooLong(chunks))) => {
                self.api.shield.log("an answer is over limits.output_bytes, so it passed the fixes unread; raise that limit to have them check it");
                return Ok(Ok(http::Response::from_parts(head, chunks)));
            }
            Ok((head, BufferedBody::Whole(bytes))) => {
                let mut headers = Headers::from_map(&head.headers).unwrap_or_default();
                let text = String::from_utf8_lossy(
                    &headers.decompress_body(bytes.to_vec(), max_bytes).unwrap_or_default(),
                )
                .into_owned();
                let own = match head.status.as_u16() {
                    200..300 => Some(Ending::with_answer(
                        Outcome::Answered,
                        self.server().answer(&headers, &text).unwrap_or(text.clone()),
                    )),
                    status @ 500.. => {
                        Some(Ending::with_cause(Outcome::Crashed, format!("the agent answered {status}")))
                    }
                    // The server has turned the request down, as it does a forged one. That must start no hand-off.
                    _ => None,
                };
                (own, text, Ok(http::Response::from_parts(head, stream::iter([Ok(bytes)]).boxed())))
            }
            Err(refusal) => {
                (Some(Ending::with_cause(Outcome::Crashed, refusal.to_string())), String::new(), Err(refusal))
            }
        };
        let Some(own) = own else { return response.map(Ok) };
        let ending = run.conclude(own.clone()).await;
        match ending.cause {
            _ if ending == own => response.map(Ok),
            None => Ok(Ok(response_with_answer(
                self.server(),
                if own.cause.is_none() { &text } else { "" },
                ending.answer,
            ))),
            Some(cause) => Err(RefusalCode::RUN_ENDED.because(cause)),
        }
    }
}

impl ProxyHandler for Incoming {
    const MAX_CONNECTIONS: usize = MAX_SHIELD_CONNECTIONS;
    const IS_SERVER: bool = true;

    fn answer(self: &Arc<Self>, _: Option<usize>, request: ProxyRequest) -> ResponseFuture {
        let this = self.clone();
        async move { this.api.shield.respond(request, |request| this.clone().serve(request)).await }.boxed()
    }

    fn exceeded(&self, what: &str) {
        self.api.shield.log(&format!("a connection was dropped, since the server's callers {what}"));
    }

    fn fail(&self, error: anyhow::Error) {
        self.api.fail(error);
    }
}
