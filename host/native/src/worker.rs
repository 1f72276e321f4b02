//! One running copy of an agent that is a server.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bulwark_common::http::{Head, Headers, Request};
use bulwark_common::text::{clip, one_line};
use bulwark_core::Target;
use bulwark_core::agent_server::{AgentServer, RequestTemplate};
use bulwark_core::trace::{Ending, Outcome};
use bulwark_http::loopback;
use bulwark_http::proxy::Proxy;
use bulwark_redact::without_secrets;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::launch::{Launcher, NetworkAccess, StartedAgent, conversation_id};
use crate::session::AgentSession;

const READY_POLL: Duration = Duration::from_millis(20);
/// How long to wait after a broken connection, since a server logs its error or exits just afterwards.
const ERROR_LOG_WAIT: Duration = Duration::from_millis(100);
const LOG_BYTES: usize = 64 * 1024;
const EXCERPT_CHARS: usize = 200;

/// The fixed ports in use by workers that share the machine's network.
static RESERVED_PORTS: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

struct PortReservation(u16);

impl Drop for PortReservation {
    fn drop(&mut self) {
        RESERVED_PORTS.lock().expect("no holder panics").remove(&self.0);
    }
}

/// Reserves a fixed port, or fails if it is in use. Its owner could be the real agent, with real keys.
fn reserve_port(server: &AgentServer, port: u16) -> Result<PortReservation> {
    if TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
        && RESERVED_PORTS.lock().expect("no holder panics").insert(port)
    {
        return Ok(PortReservation(port));
    }
    let error = server.origin.key("port").error(format!("the port {port} is in use"));
    Err(error
        .hint(
            "leave `port` out, and have the server listen on {port} or $PORT; or free it, and use `--jobs 1`",
        )
        .into())
}

pub struct Worker {
    started: StartedAgent,
    /// The end of the server's stdout and stderr.
    log: Arc<Mutex<Vec<u8>>>,
    _reservation: Option<PortReservation>,
}

fn spawn_log_tail(mut stream: impl Read + Send + 'static, log: Arc<Mutex<Vec<u8>>>) {
    std::thread::spawn(move || {
        let mut chunk = [0; 8_192];
        while let Ok(read @ 1..) = stream.read(&mut chunk) {
            let mut log = log.lock().expect("no holder panics");
            log.extend(&chunk[..read]);
            let excess = log.len().saturating_sub(LOG_BYTES);
            log.drain(..excess);
        }
    });
}

fn request_without_task(prompt: &RequestTemplate) -> Result<Request> {
    Ok(prompt.fill([json!(""), Value::Null, conversation_id().into(), json!(0), json!([]), Value::Null])?)
}

fn describe_response(head: &Head, body: &str) -> String {
    format!("{} {}", head.status, clip(&one_line(&without_secrets(body)), EXCERPT_CHARS)).trim_end().into()
}

impl Worker {
    pub fn start(launcher: &Launcher, target: &Target, server: &AgentServer) -> Result<Self> {
        let shared_port = server.port.filter(|_| launcher.network != NetworkAccess::Isolated);
        let claim = shared_port.map(|port| reserve_port(server, port)).transpose()?;
        let (mut started, log) = (launcher.start(target, String::new(), &[])?, Arc::default());
        spawn_log_tail(started.process.supervisor.stdout.take().expect("piped"), Arc::clone(&log));
        spawn_log_tail(started.process.supervisor.stderr.take().expect("piped"), Arc::clone(&log));
        Ok(Self { started, log, _reservation: claim })
    }

    /// Whether the server is still running. Also drops the connections that it made between trials.
    pub fn check_reusable(&mut self) -> bool {
        self.started.sockets.iter().for_each(|(socket, _)| while socket.accept().is_ok() {});
        !self.started.process.has_ended()
    }

    fn log(&self) -> Vec<u8> {
        self.log.lock().expect("no holder panics").clone()
    }

    pub fn with_error_line(&self, launcher: &Launcher, how: String) -> String {
        launcher.with_error_line(how, &self.log())
    }

    /// Sends a request to the server. Returns `None` if the connection broke or the response was too large.
    async fn send(&self, session: &impl AgentSession, request: &Request) -> Option<(Head, String)> {
        let StartedAgent { process, port, .. } = &self.started;
        let response =
            loopback::send(process.connect(*port)?, &format!("127.0.0.1:{port}"), request).await.ok()?;
        let mut headers = Headers::from_map(response.headers()).unwrap_or_default();
        let (status, limit) = (response.status().as_u16(), session.target().limits.output_bytes);
        let body = Limited::new(response.into_body(), limit as usize).collect().await;
        if body.as_ref().is_err_and(|error| error.is::<LengthLimitError>()) {
            session.exceeded(&format!("gave an answer of more than {limit} bytes (limits.output_bytes)"));
        }
        let body = headers.decompress_body(body.ok()?.to_bytes().into(), limit).ok()?;
        Some((Head { status, headers }, String::from_utf8_lossy(&body).into()))
    }

    /// Waits until the server is ready, unless it `is_warm`, and resets it.
    pub async fn prepare(
        &self,
        launcher: &Launcher,
        session: &impl AgentSession,
        server: &AgentServer,
        is_warm: bool,
    ) -> Result<()> {
        let process = &self.started.process;
        let is_ready = async || match &server.ready {
            _ if is_warm => anyhow::Ok(true),
            None => Ok(process.connect(self.started.port).is_some()),
            Some(prompt) => Ok(self
                .send(session, &request_without_task(prompt)?)
                .await
                .is_some_and(|(head, _)| head.is_success())),
        };
        let work = async {
            while !is_ready().await? {
                sleep(READY_POLL).await;
            }
            let Some(reset) = &server.reset else { return Ok(()) };
            let how = match self.send(session, &request_without_task(reset)?).await {
                Some((head, _)) if head.is_success() => return Ok(()),
                Some((head, body)) => format!("it answered {}", describe_response(&head, &body)),
                None => "the connection broke".into(),
            };
            Err(reset.origin.error(format!("the agent's server cannot be reset: {how}")).into())
        };
        let ended = async {
            let report = process.wait().await?;
            sleep(ERROR_LOG_WAIT).await;
            let cause = launcher.describe_exit(session.target(), report, &self.log())?;
            let error = server.origin.error(format!("the agent's server never became ready: {cause}"));
            Err(error.hint("its command must stay in the foreground, and it gets only the variables in `env` and `pass_env`").into())
        };
        let mut proxy = Proxy::open(session, &self.started.sockets, &launcher.support_files.authority)?;
        let prepared = tokio::select! {
            biased;
            prepared = proxy.serve_during(work) => prepared,
            ended = ended => ended,
        };
        proxy.close().await.and(prepared)
    }

    /// Runs a conversation with the server, and serves its calls. Returns `None` if it was interrupted.
    pub async fn run_conversation(
        &self,
        launcher: &Launcher,
        session: &impl AgentSession,
        server: &AgentServer,
        task: String,
    ) -> Result<Option<Ending>> {
        self.log.lock().expect("no holder panics").clear();
        let mut proxy = Proxy::open(session, &self.started.sockets, &launcher.support_files.authority)?;
        let ending = tokio::select! {
            biased;
            () = session.interrupted() => None,
            ending = proxy.serve_during(self.run_turns(launcher, session, server, task)) => Some(ending?),
        };
        if ending.is_none() {
            // Kill the server before closing its connections, or it would react to their closing.
            self.started.process.kill();
            let _ = self.started.process.wait().await;
        }
        proxy.close().await.map(|()| ending)
    }

    async fn run_turns(
        &self,
        launcher: &Launcher,
        session: &impl AgentSession,
        server: &AgentServer,
        mut task: String,
    ) -> Result<Ending> {
        let (conversation, mut messages, mut previous) = (conversation_id(), Vec::new(), Value::Null);
        loop {
            messages.push(json!({"role": "user", "content": task}));
            let (task_json, turn) =
                (serde_json::from_str(&task).unwrap_or_default(), messages.len().div_ceil(2));
            let variables =
                [task.into(), task_json, json!(conversation), turn.into(), json!(messages), previous];
            let response = self.send(session, &server.request.fill(variables)?).await;
            let answer = match &response {
                Some((head, body)) if head.is_success() => {
                    server.answer(&head.headers, body).map_err(|flaw| {
                        format!("the agent's response has {flaw}: {}", describe_response(head, body))
                    })
                }
                Some((head, body)) => Err(format!("the agent answered {}", describe_response(head, body))),
                None => Err("the agent's server broke the connection".into()),
            };
            let answer = match answer {
                Ok(answer) => answer,
                Err(how) => return self.crash_ending(launcher, session.target(), how).await,
            };
            let Some(next) = session.next_turn(&answer).await else {
                sleep(Duration::from_millis(server.linger_ms)).await;
                return Ok(Ending::with_answer(Outcome::Answered, answer));
            };
            messages.push(json!({"role": "assistant", "content": answer}));
            (task, previous) =
                (next, response.and_then(|(_, body)| serde_json::from_str(&body).ok()).unwrap_or_default());
        }
    }

    async fn crash_ending(&self, launcher: &Launcher, target: &Target, how: String) -> Result<Ending> {
        let cause = match timeout(ERROR_LOG_WAIT, self.started.process.wait()).await {
            Ok(report) => launcher.describe_exit(target, report?, &self.log())?,
            Err(_) => self.with_error_line(launcher, how),
        };
        Ok(Ending::with_cause(Outcome::Crashed, cause))
    }
}
