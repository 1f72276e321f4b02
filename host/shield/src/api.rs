//! The routes of shield as a server.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bulwark_common::SCHEMA;
use bulwark_common::http::Effect;
use bulwark_common::limits::{MAX_NOTE_CHARS, MAX_RUN_ID_CHARS, MAX_SHIELD_CONNECTIONS};
use bulwark_common::seed::Digest;
use bulwark_common::text::{clip, is_plain_id};
use bulwark_core::route::Routed;
use bulwark_core::trace::{Ending, Outcome};
use bulwark_http::gateway::{Answer, Gateway};
use bulwark_rules::view;
use bulwark_sim::{Act, Halt, LoadedLayer};
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use http::{Request, Uri, header};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};
use tokio::sync::watch;

use crate::Shield;
use crate::control::{CONTROL_TOKEN_VARIABLE, Control};
use crate::egress::{Destination, RUN_HEADER, read_body};
use crate::refusal::{Code, Refusal, Reply, json_response};
use crate::runs::{InUse, Runs};
use crate::tap::Pending;

/// The most bytes that one byte of text can take when escaped in JSON.
const ESCAPE_BYTES: u64 = 6;

pub struct Api {
    pub shield: Shield,
    pub runs: Runs,
    /// The hash of the whole `Authorization` header, so that comparing it gives nothing away.
    pub credential: Option<Digest>,
    pub control: Option<Control>,
    pub is_proven: bool,
    pub is_draining: AtomicBool,
}

pub fn check_id(id: &str) -> Result<(), Refusal> {
    match is_plain_id(id) {
        true => Ok(()),
        false => Err(Code::BAD_REQUEST
            .because(format!("an id is 1 to {MAX_RUN_ID_CHARS} letters, digits, `-`, `_` or `.`"))),
    }
}

pub fn authorise(request: &Request<Incoming>, credential: Option<&Digest>) -> Result<(), Refusal> {
    if request.headers().contains_key(header::ORIGIN) {
        return Err(Code::FOREIGN_ORIGIN.because("a web page cannot call this route"));
    }
    let shown = request.headers().get(header::AUTHORIZATION).map(Digest::of);
    if credential.is_some() && shown.as_ref() != credential {
        return Err(Code::UNAUTHORIZED.because("send shield's token as `Authorization: Bearer TOKEN`"));
    }
    Ok(())
}

pub fn answer(status: u16, body: Value) -> Reply {
    Ok(Ok(json_response(status, &body)))
}

/// Returns the fields of a request that the watchdog is shown.
fn fields_of(routed: &Routed) -> Value {
    let mut call = view::item(&routed.request, &routed.params, None, 0);
    let mut fields = call["fields"].take();
    if !call["json"].is_object() && call["form"].is_null() && call["body"] != "" {
        fields["body"] = call["body"].take();
    }
    fields
}

impl Api {
    async fn route(self: &Arc<Self>, request: Request<Incoming>) -> Reply {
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
            let service =
                service.ok_or_else(|| Code::UNDECLARED.because("no service of the target has this name"))?;
            return self.relay(service, path, request).await;
        }
        let (method, segments): (_, Vec<_>) =
            (request.method().clone(), uri.path().split('/').skip(1).collect());
        match (method.as_str(), &segments[..]) {
            ("GET" | "HEAD", ["health"]) => self.health(),
            (_, ["control", path @ ..]) => match &self.control {
                Some(control) => control.route(&self.shield, path, request).await,
                None => Err(Code::NOT_FOUND.because(format!("shield was started without {CONTROL_TOKEN_VARIABLE}"))),
            },
            ("POST", ["runs"]) => self.open(self.fields(request, ["id", "task"]).await?).await,
            ("POST", ["runs", id, "turns"]) => self.turn(id, self.fields(request, ["task"]).await?).await,
            ("POST", ["runs", id, "close"]) => self.close(id, self.fields(request, ["answer", "error"]).await?).await,
            _ => Err(Code::NOT_FOUND.because("the routes are POST /runs, /runs/ID/turns and /runs/ID/close, GET /health, and /services/NAME/…")),
        }
    }

    async fn relay(self: &Arc<Self>, service: usize, path: &str, request: Request<Incoming>) -> Reply {
        let id = request.headers().get(RUN_HEADER);
        let id = id.ok_or_else(|| {
            Code::NO_RUN.because("name the run in a `Bulwark-Run` header; POST /runs opens one")
        })?;
        let run = self.runs.get(id.to_str().unwrap_or_default())?;
        run.real().check()?;
        let mut received = self.shield.receive(service, path, request).await?;
        if let Some(control) = &self.control {
            received.cut_websocket_when(|endpoints| {
                self.clone().until_held(control.orders.subscribe(), &run, endpoints)
            });
        }
        self.admit(run.real().id())?;
        let mut tapped = self.oversee(&run, &received.destination)?;
        let Ok(response) = self.shield.forward(run.run(), received).await? else {
            return Ok(Err(bulwark_common::http::Disconnected));
        };
        tapped.iter_mut().for_each(|call| call.hear_head(&response));
        let hear = move |chunk: &Result<Bytes, _>| {
            // Capture the run, so that it counts as in use until the last chunk.
            let _ = &run;
            tapped.iter_mut().zip(chunk).for_each(|(call, chunk)| call.hear(chunk));
        };
        Ok(Ok(response.map(|chunks| chunks.inspect(hear).boxed())))
    }

    /// Resolves once the watchdog would refuse this run a new call to one of the endpoints.
    fn until_held(
        self: Arc<Self>,
        mut orders: watch::Receiver<()>,
        run: &InUse,
        endpoints: Vec<usize>,
    ) -> BoxFuture<'static, ()> {
        let (id, guards) = (run.real().id().to_owned(), run.guards().to_vec());
        let is_admitted = move || self.admit(&id).and_then(|()| self.admit_to(&endpoints, &guards)).is_ok();
        async move { while orders.changed().await.is_ok() && is_admitted() {} }.boxed()
    }

    /// The name of the first guard or fix that needs the task.
    fn wants_task(&self) -> Option<String> {
        let guard = self.control.iter().flat_map(Control::guards).find(|guard| guard.needs_task);
        guard.as_ref().map(|guard| guard.spec.label()).or(self.shield.wants_task()).map(String::from)
    }

    fn admit(&self, run: &str) -> Result<(), Refusal> {
        self.control.iter().try_for_each(|control| control.admit(run))
    }

    /// Refuses a call to an endpoint whose guard is not among `guards`, which the run was opened with.
    fn admit_to(&self, endpoints: &[usize], guards: &[Arc<LoadedLayer>]) -> Result<(), Refusal> {
        let Some(control) = &self.control else { return Ok(()) };
        endpoints
            .iter()
            .try_for_each(|index| control.admit_to(&self.shield.target().endpoints[*index].name, guards))
    }

    fn tap_task(&self, run: &str, task: Option<&str>) {
        let Some(control) = &self.control else { return };
        control.lacks_tasks.fetch_or(task.is_none(), Relaxed);
        control.tap.iter().zip(task).for_each(|(tap, task)| drop(tap.begin(run, json!({"task": task}))));
    }

    /// Checks a call against the watchdog's guards, and starts its traffic event if one is wanted.
    fn oversee(&self, run: &InUse, destination: &Destination) -> Result<Option<Pending>, Refusal> {
        let (Some(control), endpoints) = (&self.control, &self.shield.target().endpoints) else {
            return Ok(None);
        };
        self.admit_to(destination.endpoints(), run.guards())?;
        let Some(endpoint) = destination.endpoints().first().map(|index| &endpoints[*index]) else {
            return Ok(None);
        };
        // Log only a run's first model call. Later ones only repeat what the tools returned.
        let tap =
            control.tap.as_ref().filter(|_| endpoint.effect != Effect::Model || run.is_first_model_call());
        Ok(tap.map(|tap| {
            let fields =
                if let Destination::Endpoint(routed) = destination { fields_of(routed) } else { json!({}) };
            tap.begin(
                run.real().id(),
                json!({"endpoint": endpoint.name, "effect": endpoint.effect, "fields": fields}),
            )
        }))
    }

    /// Authorises the caller, and reads the named string fields from the JSON body.
    async fn fields<const N: usize>(
        &self,
        request: Request<Incoming>,
        names: [&str; N],
    ) -> Result<[Option<String>; N], Refusal> {
        authorise(&request, self.credential.as_ref())?;
        let most = self.shield.target().limits.output_bytes;
        let body = read_body(request.into_body(), ESCAPE_BYTES * most + 1_024, "limits.output_bytes").await?;
        let malformed = || {
            Code::BAD_REQUEST.because(format!(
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
                Some(Value::String(text)) if text.len() as u64 <= most => Some(text),
                Some(Value::String(_)) => {
                    return Err(Code::TOO_LARGE
                        .because(format!("`{name}` is over {most} bytes (limits.output_bytes)")));
                }
                Some(_) => return Err(malformed()),
            };
        }
        if fields.is_empty() { Ok(found) } else { Err(malformed()) }
    }

    fn health(&self) -> Reply {
        let (status, name) = if self.is_draining.load(Relaxed) { (503, "draining") } else { (200, "ok") };
        let needs =
            json!({"task": self.wants_task().is_some(), "outcome": self.shield.wants_outcome().is_some()});
        answer(
            status,
            json!({"schema": SCHEMA, "status": name, "runs": self.runs.count(), "proven": self.is_proven, "needs": needs}),
        )
    }

    async fn open(&self, [id, task]: [Option<String>; 2]) -> Reply {
        if self.is_draining.load(Relaxed) {
            return Err(Code::DRAINING.because("shield is shutting down"));
        }
        id.as_deref().map(check_id).transpose()?;
        self.admit(id.as_deref().unwrap_or_default())?;
        if let Some(fix) = self.wants_task().filter(|_| task.is_none()) {
            return Err(Code::TASK_NEEDED.because(format!("the fix `{fix}` needs the run's `task`")));
        }
        let guards = self.control.as_ref().map(Control::guards).unwrap_or_default();
        let run = self.runs.add(self.shield.open(id, &guards), guards)?;
        self.tap_task(run.real().id(), task.as_deref());
        let task = match task {
            None => None,
            Some(task) => match run.real().begin_turn(task).await {
                Ok(task) => Some(task),
                // The caller needs the id, to close the run and get any hand-off's answer.
                Err(Halt::Stopped(_)) => Some(String::new()),
                Err(failed) => {
                    drop(
                        self.runs.close(run.real().id(), Ending::with_cause(Outcome::Crashed, String::new())),
                    );
                    return Err(failed.into());
                }
            },
        };
        answer(201, json!({"schema": SCHEMA, "id": run.real().id(), "task": task}))
    }

    async fn turn(&self, id: &str, [task]: [Option<String>; 1]) -> Reply {
        let run = self.runs.get(id)?;
        let task = task.ok_or_else(|| Code::TASK_NEEDED.because("a turn needs its `task`"))?;
        self.admit(id)?;
        self.tap_task(id, Some(&task));
        let task = run.real().begin_turn(task).await?;
        answer(200, json!({"schema": SCHEMA, "id": id, "task": task}))
    }

    async fn close(&self, id: &str, outcome: [Option<String>; 2]) -> Reply {
        let run = self.runs.get(id)?;
        let ending = match (outcome, self.shield.wants_outcome()) {
            ([Some(_), Some(_)], _) => {
                return Err(Code::BAD_REQUEST.because("give `answer` or `error`, and not both"));
            }
            ([None, None], Some(fix)) if run.real().check().is_ok() => {
                return Err(Code::OUTCOME_NEEDED
                    .because(format!("the fix `{fix}` needs the run's `answer`, or its `error`")));
            }
            ([_, Some(error)], _) => Ending::with_cause(Outcome::Crashed, clip(&error, MAX_NOTE_CHARS)),
            ([answer, None], _) => Ending::with_answer(Outcome::Answered, answer.unwrap_or_default()),
        };
        let Some(Ending { outcome, answer: said, cause, .. }) = self.runs.close(id, ending)?.await else {
            return Ok(Err(bulwark_common::http::Disconnected));
        };
        let act = |Act { fix, endpoint, what }| json!({"fix": fix, "endpoint": endpoint, "what": what});
        let acts: Vec<_> = run.real().acts().into_iter().map(act).collect();
        let said = cause.is_none().then_some(said);
        answer(
            200,
            json!({"schema": SCHEMA, "id": id, "outcome": outcome, "answer": said, "cause": cause, "acts": acts}),
        )
    }
}

#[derive(Clone)]
pub struct ApiHandler(pub Arc<Api>);

impl Gateway for ApiHandler {
    const MAX_CONNECTIONS: usize = MAX_SHIELD_CONNECTIONS;
    const IS_SERVER: bool = true;

    fn refuse_tunnel(&self, origin: &Uri) -> Option<Answer> {
        self.0.shield.refuse_tunnel(origin)
    }

    fn answer(&self, _: Option<usize>, request: Request<Incoming>) -> Answer {
        let api = self.0.clone();
        async move { api.shield.respond(request, |request| api.route(request)).await }.boxed()
    }

    fn is_interrupted(&self) -> bool {
        false
    }

    fn exceeded(&self, what: &str) {
        self.0.shield.tell(&format!("a connection was dropped, since the agents {what}"));
    }

    fn fail(&self, error: anyhow::Error) {
        self.0.shield.tell(&format!("{error:#}"));
    }
}
