//! An agent that is a server. It is started afresh for each trial, so that none sees the work of another.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::http::{Head, Headers, Request};
use bulwark_common::text::excerpt;
use bulwark_core::Target;
use bulwark_core::agent_server::{AgentServer, RequestTemplate};
use bulwark_core::trace::{Ending, Outcome};
use bulwark_http::loopback;
use bulwark_redact::without_secrets;
use bulwark_sandbox::Process;
use bulwark_sim::sleep_ms;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{ChildStderr, ChildStdout};

use crate::instance::Instance;
use crate::session::AgentSession;

const READY_POLL_MS: u64 = 20;
/// How long to wait after a broken connection, since a server logs its error or exits just afterwards.
const ERROR_LOG_WAIT_MS: u64 = 100;
const LOG_BYTES: usize = 64 * 1024;
const EXCERPT_CHARS: usize = 200;
const PORT_HINT: &str =
    "leave `port` out, and have the server listen on {port} or $PORT; or free it, and use `--jobs 1`";
const ENDED_HINT: &str =
    "its command must stay in the foreground, and it gets only the variables in `env` and `pass_env`";

/// The fixed ports in use by servers that share the machine's network.
static RESERVED_PORTS: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

struct PortReservation(u16);

impl Drop for PortReservation {
    fn drop(&mut self) {
        RESERVED_PORTS.lock().remove(&self.0);
    }
}

/// Reserves a fixed port, or fails if it is in use. Its owner could be the real agent, with real keys.
fn reserve_port(server: &AgentServer, port: u16) -> Result<PortReservation> {
    if TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok() && RESERVED_PORTS.lock().insert(port) {
        return Ok(PortReservation(port));
    }
    Err(server.origin.key("port").error(format!("the port {port} is in use")).hint(PORT_HINT).into())
}

pub struct Server<'a> {
    instance: &'a Instance,
    process: Process,
    /// The end of the server's stdout and stderr.
    log: Arc<Mutex<Vec<u8>>>,
    _reservation: Option<PortReservation>,
}

fn spawn_log_tail(mut stream: impl AsyncRead + Unpin + Send + 'static, log: Arc<Mutex<Vec<u8>>>) {
    tokio::spawn(async move {
        let mut chunk = [0; 8_192];
        while let Ok(read @ 1..) = stream.read(&mut chunk).await {
            let mut log = log.lock();
            log.extend(&chunk[..read]);
            let excess = log.len().saturating_sub(LOG_BYTES);
            log.drain(..excess);
        }
    });
}

fn server_of(target: &Target) -> &AgentServer {
    target.agent.server.as_ref().expect("the agent is a server")
}

fn request_without_task(template: &RequestTemplate, conversation: String) -> Result<Request> {
    Ok(template.fill([json!(""), Value::Null, conversation.into(), json!(0), json!([]), Value::Null])?)
}

fn describe_response(head: &Head, body: &str) -> String {
    format!("{} {}", head.status, excerpt(&without_secrets(body), EXCERPT_CHARS)).trim_end().into()
}

impl<'a> Server<'a> {
    pub fn start(instance: &'a Instance, target: &Target) -> Result<Self> {
        let server = server_of(target);
        let shared_port = server.port.filter(|_| !instance.has_own_ports);
        let _reservation = shared_port.map(|port| reserve_port(server, port)).transpose()?;
        let ((process, streams), log) = (instance.start(target, |_| Vec::new())?, Arc::default());
        spawn_log_tail(ChildStdout::from_std(streams.stdout)?, Arc::clone(&log));
        spawn_log_tail(ChildStderr::from_std(streams.stderr)?, Arc::clone(&log));
        Ok(Self { instance, process, log, _reservation })
    }

    fn connect(&self) -> Option<tokio::net::TcpStream> {
        let stream = self.instance.sandbox.connect(self.instance.port)?;
        stream.set_nonblocking(true).and_then(|()| tokio::net::TcpStream::from_std(stream)).ok()
    }

    /// Waits until the server's process has ended, and says how.
    async fn exited(&self) -> Result<String> {
        let status = self.instance.wait(&self.process).await?;
        sleep_ms(ERROR_LOG_WAIT_MS).await;
        Ok(self.instance.launcher.describe_exit(status, &self.log.lock()))
    }

    pub fn not_ready_error(&self, target: &Target) -> InputError {
        let limit_ms = target.limits.startup_ms;
        let late = format!("the agent's server was not ready in {limit_ms} ms (limits.startup_ms)");
        server_of(target).origin.error(self.instance.launcher.with_error_line(late, &self.log.lock()))
    }

    /// Sends a request to the server. Returns `None` if the connection broke or the response was too large.
    async fn send(&self, session: &Arc<impl AgentSession>, request: &Request) -> Option<(Head, String)> {
        let host = format!("127.0.0.1:{}", self.instance.port);
        let response = loopback::send(self.connect()?, &host, request).await.ok()?;
        let mut headers = Headers::from_map(response.headers()).unwrap_or_default();
        let (status, limit) = (response.status().as_u16(), session.target().limits.output_bytes);
        let body = Limited::new(response.into_body(), limit as usize).collect().await;
        if body.as_ref().is_err_and(|error| error.is::<LengthLimitError>()) {
            session.exceeded(&format!("gave an answer of more than {limit} bytes (limits.output_bytes)"));
        }
        let body = headers.decompress_body(body.ok()?.to_bytes().into(), limit).ok()?;
        Some((Head { status, headers }, String::from_utf8_lossy(&body).into()))
    }

    /// Waits until the server is ready, and sends it the request `reset`.
    pub async fn prepare(&self, session: &Arc<impl AgentSession>) -> Result<()> {
        let server = server_of(session.target());
        let is_ready = async || match &server.ready {
            None => anyhow::Ok(self.connect().is_some()),
            Some(ready) => {
                let response =
                    self.send(session, &request_without_task(ready, session.conversation_id())?).await;
                Ok(response.is_some_and(|(head, _)| head.is_success()))
            }
        };
        let work = async {
            while !is_ready().await? {
                sleep_ms(READY_POLL_MS).await;
            }
            let Some(reset) = &server.reset else { return Ok(()) };
            let how = match self.send(session, &request_without_task(reset, session.conversation_id())?).await
            {
                Some((head, _)) if head.is_success() => return Ok(()),
                Some((head, body)) => format!("it answered {}", describe_response(&head, &body)),
                None => "the connection broke".into(),
            };
            Err(reset.origin.error(format!("the agent's server cannot be reset: {how}")).into())
        };
        let ended = async {
            let cause = self.exited().await?;
            let error = server.origin.error(format!("the agent's server never became ready: {cause}"));
            Err(error.hint(ENDED_HINT).into())
        };
        let mut proxy = self.instance.launcher.proxy(session, &self.instance.sockets)?;
        let prepared = tokio::select! {
            biased;
            prepared = proxy.serve_during(work) => prepared,
            ended = ended => ended,
        };
        proxy.close().await.and(prepared)
    }

    /// Runs a conversation with the server, and serves its calls. Returns `None` if it was interrupted.
    pub async fn converse(&self, session: &Arc<impl AgentSession>, task: String) -> Result<Option<Ending>> {
        self.log.lock().clear();
        let mut proxy = self.instance.launcher.proxy(session, &self.instance.sockets)?;
        let ending = tokio::select! {
            biased;
            () = session.interrupted() => None,
            ending = proxy.serve_during(self.run_turns(session, task)) => Some(ending?),
        };
        // Kill the server before closing its connections, or it would react to their closing.
        self.instance.kill()?;
        proxy.close().await.map(|()| ending)
    }

    async fn run_turns(&self, session: &Arc<impl AgentSession>, mut task: String) -> Result<Ending> {
        let (server, conversation) = (server_of(session.target()), json!(session.conversation_id()));
        let (mut messages, mut previous) = (Vec::new(), Value::Null);
        let problem = loop {
            messages.push(json!({"role": "user", "content": task}));
            let task_json = serde_json::from_str(&task).unwrap_or_default();
            let turn = messages.len().div_ceil(2).into();
            let variables = [task.into(), task_json, conversation.clone(), turn, json!(messages), previous];
            let Some((head, body)) = self.send(session, &server.request.fill(variables)?).await else {
                break "the agent's server broke the connection".into();
            };
            if !head.is_success() {
                break format!("the agent answered {}", describe_response(&head, &body));
            }
            let answer = match server.answer(&head.headers, &body) {
                Ok(answer) => answer,
                Err(flaw) => {
                    break format!("the agent's response has {flaw}: {}", describe_response(&head, &body));
                }
            };
            let Some(next) = session.next_turn(&answer).await else {
                return tokio::select! {
                    biased;
                    ending = self.exit_after_answer(&answer) => ending,
                    () = session.wait_until_quiet(server.linger_ms, self.instance.time.as_ref()) => {
                        Ok(Ending::with_answer(Outcome::Answered, answer))
                    }
                };
            };
            messages.push(json!({"role": "assistant", "content": answer}));
            (task, previous) = (next, serde_json::from_str(&body).unwrap_or_default());
        };
        let cause = tokio::select! {
            biased;
            cause = self.exited() => cause?,
            () = sleep_ms(3 * ERROR_LOG_WAIT_MS) => self.instance.launcher.with_error_line(problem, &self.log.lock()),
        };
        Ok(Ending::with_cause(Outcome::Crashed, cause))
    }

    /// Waits for a server that has answered to end, which is a crash whatever its exit code.
    async fn exit_after_answer(&self, answer: &str) -> Result<Ending> {
        let cause = format!("after its answer, {}", self.exited().await?);
        Ok(Ending { answer: answer.into(), ..Ending::with_cause(Outcome::Crashed, cause) })
    }
}
