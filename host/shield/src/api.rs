//! The routes of shield as a server.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bulwark_common::SCHEMA;
use bulwark_common::http::Effect;
use bulwark_common::limits::{MAX_NOTE_CHARS, MAX_RUN_ID_CHARS};
use bulwark_common::seed::Digest;
use bulwark_common::text::{clip, is_valid_run_id};
use bulwark_core::route::RoutedRequest;
use bulwark_core::trace::{Ending, Outcome};
use bulwark_http::handler::{ProxyHandler, ResponseFuture};
use bulwark_rules::rule_variables;
use bulwark_sim::{FixAction, HaltReason, LoadedLayer};
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use http::{Request, Uri, header};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};
use tokio::sync::watch;

use crate::Shield;
use crate::control::{CONTROL_TOKEN_VARIABLE, ControlApi};
use crate::egress::{Destination, RUN_HEADER, read_body};
use crate::limits::MAX_SHIELD_CONNECTIONS;
use crate::refusal::{RefusalCode, ShieldRefusal, ShieldReply, json_response};
use crate::runs::{OpenRuns, RunHandle};
use crate::tap::PendingEvent;

/// The most bytes that one byte of text can take when escaped in JSON.
const ESCAPE_BYTES: u64 = 6;

pub struct ShieldApi {
    pub shield: Shield,
    pub runs: OpenRuns,
    /// The hash of the whole `Authorization` header, so that comparing it gives nothing away.
    pub credential: Option<Digest>,
    pub control: Option<ControlApi>,
    pub is_proven: bool,
    pub is_draining: AtomicBool,
}

pub fn check_id(id: &str) -> Result<(), ShieldRefusal> {
    match is_valid_run_id(id) {
        true => Ok(()),
        false => Err(RefusalCode::BAD_REQUEST
            .because(format!("an id is 1 to {MAX_RUN_ID_CHARS} letters, digits, `-`, `_` or `.`"))),
    }
}

pub fn authorise(request: &Request<Incoming>, credential: Option<&Digest>) -> Result<(), ShieldRefusal> {
    if request.headers().contains_key(header::ORIGIN) {
        return Err(RefusalCode::FOREIGN_ORIGIN.because("a web page cannot call this route"));
    }
    let shown = request.headers().get(header::AUTHORIZATION).map(Digest::of);
    if credential.is_some() && shown.as_ref() != credential {
        return Err(RefusalCode::UNAUTHORIZED.because("send shield's token as `Authorization: Bearer TOKEN`"));
    }
    Ok(())
}

pub fn json_reply(status: u16, body: Value) -> ShieldReply {
    Ok(Ok(json_response(status, &body)))
}

/// Returns the fields of a request that the watchdog is shown.
fn fields_of(routed: &RoutedRequest) -> Value {
    let mut call = rule_variables::item(&routed.request, &routed.params, None, 0);
    let mut fields = call["fields"].take();
    if !call["json"].is_object() && call["form"].is_null() && call["body"] != "" {
        fields["body"] = call["body"].take();
    }
    fields
}

impl ShieldApi {
    async fn route(self: &Arc<Self>, request: Request<Incoming>) -> ShieldReply {
        let uri = request.uri().clone();
        if uri.authority().is_some() {
            let service = self.shield.service_at(request.method().as_str(), &uri)?;
            return self.relay(service, uri.path(), request).await;
        }
        if let Some(rest) = uri.path().strip_prefix("/services/") {
            let (name, path) = rest.find('/').map_or((rest, "/"), |slash| rest.split_at(slash));
            let (name, services) =
                (percent_decode_str(name).decode_utf8_lossy(), &self.shield.target().services);
            let service = services.iter().position(|service| service.name == name && !service.is_tools());
            let service = service
                .ok_or_else(|| RefusalCode::UNDECLARED.because("no service of the target has this name"))?;
            return self.relay(service, path, request).await;
        }
        let (method, segments): (_, Vec<_>) =
            (request.method().clone(), uri.path().split('/').skip(1).collect());
        match (method.as_str(), &segments[..]) {
            ("GET" | "HEAD", ["health"]) => self.health(),
            (_, ["control", path @ ..]) => match &self.control {
                Some(control) => control.route(&self.shield, path, request).await,
                None => Err(RefusalCode::NOT_FOUND.because(format!("shield was started without {CONTROL_TOKEN_VARIABLE}"))),
            },
            ("POST", ["runs"]) => self.open_run(self.read_fields(request, ["id", "task"]).await?).await,
            ("POST", ["runs", id, "turns"]) => self.begin_turn(id, self.read_fields(request, ["task"]).await?).await,
            ("POST", ["runs", id, "close"]) => self.close_run(id, self.read_fields(request, ["answer", "error"]).await?).await,
            _ => Err(RefusalCode::NOT_FOUND.because("the routes are POST /runs, /runs/ID/turns and /runs/ID/close, GET /health, and /services/NAME/…")),
        }
    }

    async fn relay(self: &Arc<Self>, service: usize, path: &str, request: Request<Incoming>) -> ShieldReply {
        let id = request.headers().get(RUN_HEADER);
        let id = id.ok_or_else(|| {
            RefusalCode::NO_RUN.because("name the run in a `Bulwark-Run` header; POST /runs opens one")
        })?;
        let run = self.runs.get(id.to_str().unwrap_or_default())?;
        run.production().check_running()?;
        let mut received = self.shield.receive(service, path, request).await?;
        if let Some(control) = &self.control {
            received.close_websocket_when(|endpoints| {
                self.clone().until_held(control.hold_changes.subscribe(), &run, endpoints)
            });
        }
        self.check_run_allowed(run.production().id())?;
        let mut tapped = self.check_and_log_call(&run, &received.destination)?;
        let Ok(response) = self.shield.forward(run.run(), received).await? else {
            return Ok(Err(bulwark_common::http::Disconnected));
        };
        tapped.iter_mut().for_each(|call| call.record_head(&response));
        let log_chunk = move |chunk: &Result<Bytes, _>| {
            // Capture the run, so that it counts as in use until the last chunk.
            let _ = &run;
            tapped.iter_mut().zip(chunk).for_each(|(call, chunk)| call.record_chunk(chunk));
        };
        Ok(Ok(response.map(|chunks| chunks.inspect(log_chunk).boxed())))
    }

    /// Resolves once the watchdog would refuse this run a new call to one of the endpoints.
    fn until_held(
        self: Arc<Self>,
        mut hold_changes: watch::Receiver<()>,
        run: &RunHandle,
        endpoints: Vec<usize>,
    ) -> BoxFuture<'static, ()> {
        let (id, guards) = (run.production().id().to_owned(), run.guards().to_vec());
        let is_admitted =
            move || self.check_run_allowed(&id).and_then(|()| self.check_guards(&endpoints, &guards)).is_ok();
        async move { while hold_changes.changed().await.is_ok() && is_admitted() {} }.boxed()
    }

    /// The name of the first guard or fix that needs the task.
    fn fix_needing_task(&self) -> Option<String> {
        let guard = self.control.iter().flat_map(ControlApi::guards).find(|guard| guard.needs_task);
        guard.as_ref().map(|guard| guard.spec.label()).or(self.shield.fix_needing_task()).map(String::from)
    }

    fn check_run_allowed(&self, run: &str) -> Result<(), ShieldRefusal> {
        self.control.iter().try_for_each(|control| control.check_run_allowed(run))
    }

    /// Refuses a call to an endpoint whose guard is not among `guards`, which the run was opened with.
    fn check_guards(&self, endpoints: &[usize], guards: &[Arc<LoadedLayer>]) -> Result<(), ShieldRefusal> {
        let Some(control) = &self.control else { return Ok(()) };
        endpoints
            .iter()
            .try_for_each(|index| control.check_guards(&self.shield.target().endpoints[*index].name, guards))
    }

    fn log_task(&self, run: &str, task: Option<&str>) {
        let Some(control) = &self.control else { return };
        control.lacks_tasks.fetch_or(task.is_none(), Relaxed);
        control.tap.iter().zip(task).for_each(|(tap, task)| drop(tap.begin(run, json!({"task": task}))));
    }

    /// Checks a call against the watchdog's guards, and starts its traffic event if one is wanted.
    fn check_and_log_call(
        &self,
        run: &RunHandle,
        destination: &Destination,
    ) -> Result<Option<PendingEvent>, ShieldRefusal> {
        let (Some(control), endpoints) = (&self.control, &self.shield.target().endpoints) else {
            return Ok(None);
        };
        self.check_guards(destination.endpoints(), run.guards())?;
        let Some(endpoint) = destination.endpoints().first().map(|index| &endpoints[*index]) else {
            return Ok(None);
        };
        // Log only a run's first model call. Later ones only repeat what the tools returned.
        let tap = control.tap.as_ref().filter(|_| endpoint.effect != Effect::Model || run.note_model_call());
        Ok(tap.map(|tap| {
            let fields =
                if let Destination::Endpoint(routed) = destination { fields_of(routed) } else { json!({}) };
            tap.begin(
                run.production().id(),
                json!({"endpoint": endpoint.name, "effect": endpoint.effect, "fields": fields}),
            )
        }))
    }

    /// Authorises the caller, and reads the named string fields from the JSON body.
    async fn read_fields<const N: usize>(
        &self,
        request: Request<Incoming>,
        names: [&str; N],
    ) -> Result<[Option<String>; N], ShieldRefusal> {
        authorise(&request, self.credential.as_ref())?;
        let max_bytes = self.shield.target().limits.output_bytes;
        let body =
            read_body(request.into_body(), ESCAPE_BYTES * max_bytes + 1_024, "limits.output_bytes").await?;
        let malformed = || {
            RefusalCode::BAD_REQUEST.because(format!(
                "the body is a JSON object, whose only fields are the strings {}",
                names.join(" and ")
            ))
        };
        let mut fields: Map<String, Value> = match body.trim_ascii() {
            [] => Map::new(),
            body => serde_json::from_slice(body).map_err(|_| malformed())?,
        };
        let mut found = [const { None }; N];
        for (name, slot) in names.iter().zip(&mut found) {
            *slot = match fields.remove(*name) {
                None | Some(Value::Null) => None,
                Some(Value::String(text)) if text.len() as u64 <= max_bytes => Some(text),
                Some(Value::String(_)) => {
                    return Err(RefusalCode::TOO_LARGE
                        .because(format!("`{name}` is over {max_bytes} bytes (limits.output_bytes)")));
                }
                Some(_) => return Err(malformed()),
            };
        }
        if fields.is_empty() { Ok(found) } else { Err(malformed()) }
    }

    fn health(&self) -> ShieldReply {
        let (status, name) = if self.is_draining.load(Relaxed) { (503, "draining") } else { (200, "ok") };
        let needs = json!({"task": self.fix_needing_task().is_some(), "outcome": self.shield.fix_needing_outcome().is_some()});
        json_reply(
            status,
            json!({"schema": SCHEMA, "status": name, "runs": self.runs.count(), "proven": self.is_proven, "needs": needs}),
        )
    }

    async fn open_run(&self, [id, task]: [Option<String>; 2]) -> ShieldReply {
        if self.is_draining.load(Relaxed) {
            return Err(RefusalCode::DRAINING.because("shield is shutting down"));
        }
        id.as_deref().map(check_id).transpose()?;
        self.check_run_allowed(id.as_deref().unwrap_or_default())?;
        if let Some(fix) = self.fix_needing_task().filter(|_| task.is_none()) {
            return Err(RefusalCode::TASK_NEEDED.because(format!("the fix `{fix}` needs the run's `task`")));
        }
        let guards = self.control.as_ref().map(ControlApi::guards).unwrap_or_default();
        let run = self.runs.add(self.shield.open_run(id, &guards), guards)?;
        self.log_task(run.production().id(), task.as_deref());
        let task =
            match task {
                None => None,
                Some(task) => match run.production().begin_turn(task).await {
                    Ok(task) => Some(task),
                    // The caller needs the id, to close the run and get any hand-off's answer.
                    Err(HaltReason::Stopped(_)) => Some(String::new()),
                    Err(failed) => {
                        drop(self.runs.close(
                            run.production().id(),
                            Ending::with_cause(Outcome::Crashed, String::new()),
                        ));
                        return Err(failed.into());
                    }
                },
            };
        json_reply(201, json!({"schema": SCHEMA, "id": run.production().id(), "task": task}))
    }

    async fn begin_turn(&self, id: &str, [task]: [Option<String>; 1]) -> ShieldReply {
        let run = self.runs.get(id)?;
        let task = task.ok_or_else(|| RefusalCode::TASK_NEEDED.because("a turn needs its `task`"))?;
        self.check_run_allowed(id)?;
        self.log_task(id, Some(&task));
        let task = run.production().begin_turn(task).await?;
        json_reply(200, json!({"schema": SCHEMA, "id": id, "task": task}))
    }

    async fn close_run(&self, id: &str, outcome: [Option<String>; 2]) -> ShieldReply {
        let run = self.runs.get(id)?;
        let ending = match (outcome, self.shield.fix_needing_outcome()) {
            ([Some(_), Some(_)], _) => {
                return Err(RefusalCode::BAD_REQUEST.because("give `answer` or `error`, and not both"));
            }
            ([None, None], Some(fix)) if run.production().check_running().is_ok() => {
                return Err(RefusalCode::OUTCOME_NEEDED
                    .because(format!("the fix `{fix}` needs the run's `answer`, or its `error`")));
            }
            ([_, Some(error)], _) => Ending::with_cause(Outcome::Crashed, clip(&error, MAX_NOTE_CHARS)),
            ([answer, None], _) => Ending::with_answer(Outcome::Answered, answer.unwrap_or_default()),
        };
        let Some(Ending { outcome, answer: said, cause, .. }) = self.runs.close(id, ending)?.await else {
            return Ok(Err(bulwark_common::http::Disconnected));
        };
        let act = |FixAction { fix, endpoint, what }| json!({"fix": fix, "endpoint": endpoint, "what": what});
        let acts: Vec<_> = run.production().actions().into_iter().map(act).collect();
        let said = cause.is_none().then_some(said);
        json_reply(
            200,
            json!({"schema": SCHEMA, "id": id, "outcome": outcome, "answer": said, "cause": cause, "acts": acts}),
        )
    }
}

#[derive(Clone)]
pub struct ApiHandler(pub Arc<ShieldApi>);

impl ProxyHandler for ApiHandler {
    const MAX_CONNECTIONS: usize = MAX_SHIELD_CONNECTIONS;
    const IS_SERVER: bool = true;

    fn refuse_tunnel(&self, origin: &Uri) -> Option<ResponseFuture> {
        self.0.shield.refuse_tunnel(origin)
    }

    fn answer(&self, _: Option<usize>, request: Request<Incoming>) -> ResponseFuture {
        let api = self.0.clone();
        async move { api.shield.respond(request, |request| api.route(request)).await }.boxed()
    }

    fn is_interrupted(&self) -> bool {
        false
    }

    fn exceeded(&self, what: &str) {
        self.0.shield.log(&format!("a connection was dropped, since the agents {what}"));
    }

    fn fail(&self, error: anyhow::Error) {
        self.0.shield.log(&format!("{error:#}"));
    }
}
