//! An agent that is a Wasm component, with `wasi:http` led into the trial.

use std::time::Duration;

use anyhow::{Result, anyhow};
use bulwark_core::files::Files;
use bulwark_core::limits::{MAX_HEADER_BYTES, MAX_NOTE_CHARS};
use bulwark_core::seed::Digest;
use bulwark_core::text::clip;
use bulwark_core::trace::{Ending, Outcome};
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use wasmtime_wasi_http::{
    Error, RequestOptions, WasiBody, WasiHttpCtx, WasiHttpCtxView, WasiHttpHooks, WasiHttpView,
};

use super::port::AGENT;
use super::{Agent, Port};
use crate::World;
use crate::bindings::agent::AgentPre;
use crate::message::Chunks;
use crate::plugin::{self, Kind};
use crate::sandbox::{self, Downfall, Identity, Sandbox};

struct ComponentAgent {
    pre: AgentPre<Sandbox<Http>>,
    file: String,
    digest: Digest,
    env: Vec<(String, String)>,
}

impl World {
    /// Loads the component `file` from `files`: the target's own, or a workspace's.
    pub fn load_agent(&self, files: &Files, file: &str) -> Result<Box<dyn Agent>> {
        let (target, engine) = (&self.target, &self.simulator.plain);
        let refuse = |message: String| target.agent.origin.key("component").error(message);
        let bytes = plugin::read(files, file).map_err(refuse)?;
        let component = plugin::compile(engine, Kind::Agent, file, &bytes).map_err(refuse)?;
        let mut linker = sandbox::linker(engine)?;
        wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)?;
        let pre = linker.instantiate_pre(&component).and_then(AgentPre::new);
        let urls = target.services.iter().filter_map(|service| {
            Some((service.env.clone()?, service.base_url(&service.url.origin().ascii_serialization())))
        });
        Ok(Box::new(ComponentAgent {
            pre: pre.map_err(|error| refuse(Kind::Agent.mismatch(file, &error)))?,
            file: file.into(),
            digest: Digest::of(&bytes),
            env: urls.chain(target.agent.env.clone()).collect(),
        }))
    }
}

impl ComponentAgent {
    async fn perform(&self, port: Port, task: String) -> Result<Option<Ending>> {
        let mut context = WasiHttpCtx::new();
        context.set_field_size_limit(MAX_HEADER_BYTES);
        let identity = Identity { party: AGENT.clone(), chooser: AGENT.name.clone() };
        let mut store = Sandbox::store(
            self.pre.engine(),
            port.0.clone(),
            identity,
            &self.env,
            Http { context, port: port.clone() },
        );
        let limit = port.target().limits.output_bytes;
        // One instance for the whole conversation, so that it can remember.
        let work = async {
            let (instance, mut task) = (self.pre.instantiate_async(&mut store).await?, task);
            loop {
                let result = instance.call_run(&mut store, &task).await?;
                let next = match &result {
                    Ok(answer) if answer.len() as u64 <= limit => port.next_turn(answer).await,
                    _ => None,
                };
                let Some(next) = next else { return wasmtime::Result::<_>::Ok(result) };
                task = next;
            }
        };
        let result = tokio::select! {
            biased;
            () = port.interrupted() => return Ok(None),
            result = work => result,
        };
        let downfall = match (result, store.data().output_overflow()) {
            (_, Some(overflow)) => overflow,
            (Err(error), None) => store.data().downfall(&error),
            (Ok(Ok(answer)), None) if answer.len() as u64 > limit => {
                Downfall::Exceeded(format!("gave an answer of more than {limit} bytes (limits.output_bytes)"))
            }
            (Ok(Ok(answer)), None) => return Ok(Some(Ending::with_answer(Outcome::Answered, answer))),
            (Ok(Err(cause)), None) => {
                return Ok(Some(Ending::with_cause(Outcome::Crashed, clip(&cause, MAX_NOTE_CHARS))));
            }
        };
        match downfall {
            Downfall::Host(_) => Err(anyhow!("the agent {downfall}")),
            Downfall::Exceeded(what) => {
                port.exceeded(&what);
                Ok(None)
            }
            _ => Ok(Some(Ending::with_cause(Outcome::Crashed, format!("the agent {downfall}")))),
        }
    }
}

impl Agent for ComponentAgent {
    fn is_hermetic(&self) -> bool {
        true
    }

    fn pin(&self) -> Option<(&str, Digest)> {
        Some((&self.file, self.digest))
    }

    fn run(&self, port: Port, task: String) -> LocalBoxFuture<'_, Result<Option<Ending>>> {
        self.perform(port, task).boxed_local()
    }
}

struct Http {
    context: WasiHttpCtx,
    port: Port,
}

impl WasiHttpView for Sandbox<Http> {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView { ctx: &mut self.own.context, table: &mut self.table, hooks: &mut self.own.port }
    }
}

type Io = Box<dyn Future<Output = Result<(), Error>> + Send>;

/// Connecting takes no time, so of WASI's timeouts only the first-byte and between-bytes ones can pass.
impl WasiHttpHooks for Port {
    fn send_request(
        &mut self,
        request: http::Request<WasiBody>,
        options: Option<RequestOptions>,
        _: Io,
    ) -> Box<dyn Future<Output = Result<(http::Response<WasiBody>, Io), Error>> + Send> {
        let options = options.unwrap_or_default();
        let service = self.target().service_at(request.method().as_str(), request.uri());
        let pending = self.send(service, request);
        Box::new(async move {
            let broken =
                |_| if service.is_some() { Error::ConnectionTerminated } else { Error::HttpRequestDenied };
            let response = within(options.first_byte_timeout, pending).await?.map_err(broken)?;
            let response =
                response.into_http().map(|chunks| wasi_body(chunks, options.between_bytes_timeout));
            Ok((response, Box::new(async { Ok(()) }) as Io))
        })
    }
}

async fn within<T>(limit: Option<Duration>, work: impl Future<Output = T>) -> Result<T, Error> {
    match limit {
        Some(limit) => tokio::time::timeout(limit, work).await.map_err(|_| Error::ConnectionReadTimeout),
        None => Ok(work.await),
    }
}

fn wasi_body(chunks: Chunks, between_bytes: Option<Duration>) -> WasiBody {
    let frames = stream::try_unfold(chunks, move |mut chunks| async move {
        let chunk = within(between_bytes, chunks.next())
            .await?
            .transpose()
            .map_err(|_| Error::ConnectionTerminated)?;
        Ok(chunk.map(|chunk| (Frame::data(chunk), chunks)))
    });
    StreamBody::new(frames).boxed_unsync()
}
