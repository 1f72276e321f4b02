//! An agent that is a server. It is started afresh for each trial, so that none sees the work of another.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::http::{Head, Headers, Request};
use bulwark_common::text::excerpt;
use bulwark_core::Target;
use bulwark_core::agent_server::{AgentServer, RequestTemplate};
use bulwark_core::run::RUN_HEADER;
use bulwark_core::signature::Sending;
use bulwark_core::trace::{Ending, Outcome};
use bulwark_http::loopback;
use bulwark_redact::without_secrets;
use bulwark_sandbox::Process;
use bulwark_sim::{agents_date, sleep_ms};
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
/// With these a server turns down a task that it is working on, or has done.
const BUSY_STATUSES: [u16; 4] = [409, 423, 425, 429];
const PORT_HINT: &str =
    "leave `port` out, and have the server listen on {port} or $PORT; or free it, and use `--jobs 1`";
const READY_HINT: &str = "it must listen on `{port}` or $PORT, unless `port` names its own, and answer `ready` with a 2xx; if it is only slow, raise `limits.startup_ms`";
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

/// One conversation with a server.
pub struct Conversation {
    id: String,
    /// By number, each turn that has been sent: its task, and the first answer with the response that held it.
    turns: RefCell<BTreeMap<usize, (String, Option<Answer>)>>,
}

struct Answer {
    text: String,
    response: Value,
}

/// A task on its way to a server.
pub struct Delivery<'a> {
    pub task: String,
    /// The number of its turn, from 1.
    pub turn: usize,
    /// The id of its run, in a trial.
    pub run: Option<&'a str>,
    /// Whether an earlier run has had this task.
    pub is_repeat: bool,
    /// Says whether the server has had a task twice by now, or two at once.
    pub is_repeated: &'a dyn Fn() -> bool,
}

impl Conversation {
    pub fn new(id: String) -> Self {
        Self { id, turns: RefCell::default() }
    }

    /// Notes a turn, and returns the values of the variables that its request is made from.
    fn begin_turn(&self, turn: usize, task: &str) -> [Value; 6] {
        let mut turns = self.turns.borrow_mut();
        turns.entry(turn).or_insert((task.into(), None));
        let (mut messages, mut previous) = (Vec::new(), Value::Null);
        for (earlier, answer) in turns.range(..turn).map(|(_, turn)| turn) {
            messages.push(json!({"role": "user", "content": earlier}));
            if let Some(Answer { text, response }) = answer {
                messages.push(json!({"role": "assistant", "content": text}));
                previous = response.clone();
            }
        }
        messages.push(json!({"role": "user", "content": task}));
        let task_json = serde_json::from_str(task).unwrap_or_default();
        [task.into(), task_json, json!(self.id), turn.into(), messages.into(), previous]
    }

    fn note_answer(&self, turn: usize, text: &str, body: &str) {
        if let Some((_, answer)) = self.turns.borrow_mut().get_mut(&turn) {
            answer.get_or_insert(Answer {
                text: text.into(),
                response: serde_json::from_str(body).unwrap_or_default(),
            });
        }
    }

    fn without_task(&self) -> [Value; 6] {
        [json!(""), Value::Null, json!(self.id), json!(0), json!([]), Value::Null]
    }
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

fn describe_response(head: &Head, body: &str) -> String {
    format!("{} {}", head.status, excerpt(&without_secrets(body), EXCERPT_CHARS)).trim_end().into()
}

impl<'a> Server<'a> {
    pub fn start(instance: &'a Instance, target: &Target) -> Result<Self> {
        let server = server_of(target);
        let shared_port = server.port.filter(|_| !instance.has_own_ports);
        let _reservation = shared_port.map(|port| reserve_port(server, port)).transpose()?;
        let ((process, streams), log) =
            (instance.start(target, &instance.listeners[0], |_| Vec::new())?, Arc::default());
        spawn_log_tail(ChildStdout::from_std(streams.stdout)?, Arc::clone(&log));
        spawn_log_tail(ChildStderr::from_std(streams.stderr)?, Arc::clone(&log));
        Ok(Self { instance, process, log, _reservation })
    }

    fn connect(&self) -> Option<tokio::net::TcpStream> {
        let stream = self.instance.sandbox.connect(self.instance.port)?;
        stream.set_nonblocking(true).and_then(|()| tokio::net::TcpStream::from_std(stream)).ok()
    }

    /// Waits until the server's process has ended, and says how.
    pub async fn exited(&self) -> Result<String> {
        let status = self.instance.wait(&self.process).await?;
        sleep_ms(ERROR_LOG_WAIT_MS).await;
        Ok(self.instance.launcher.describe_exit(status, &self.log.lock()))
    }

    pub fn not_ready_error(&self, target: &Target) -> InputError {
        let limit_ms = target.limits.startup_ms;
        let late = format!("the agent's server was not ready in {limit_ms} ms (limits.startup_ms)");
        server_of(target)
            .origin
            .error(self.instance.launcher.with_error_line(late, &self.log.lock()))
            .hint(READY_HINT)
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

    /// Makes a request from its template, and signs it if the template says so.
    fn request(
        &self,
        template: &RequestTemplate,
        variables: [Value; 6],
        turn: usize,
        is_repeat: bool,
    ) -> Result<Request> {
        let mut request = template.fill(variables)?;
        if let Some(signature) = &template.signature {
            signature.sign(
                &mut request,
                &self.instance.variable(&signature.secret_env),
                Sending { date: agents_date(), turn, is_repeat },
            )?;
        }
        Ok(request)
    }

    pub async fn wait_until_ready(
        &self,
        session: &Arc<impl AgentSession>,
        conversation: &Conversation,
    ) -> Result<()> {
        let is_ready = async || match &server_of(session.target()).ready {
            None => anyhow::Ok(self.connect().is_some()),
            Some(ready) => {
                let response =
                    self.send(session, &self.request(ready, conversation.without_task(), 0, false)?).await;
                Ok(response.is_some_and(|(head, _)| head.is_success()))
            }
        };
        while !is_ready().await? {
            sleep_ms(READY_POLL_MS).await;
        }
        Ok(())
    }

    /// Waits until the server is ready, and sends it the request `reset`. It serves the server's calls meanwhile.
    pub async fn prepare(&self, session: &Arc<impl AgentSession>, conversation: &Conversation) -> Result<()> {
        let server = server_of(session.target());
        let work = async {
            self.wait_until_ready(session, conversation).await?;
            let Some(reset) = &server.reset else { return Ok(()) };
            let how = match self
                .send(session, &self.request(reset, conversation.without_task(), 0, false)?)
                .await
            {
                Some((head, _)) if head.is_success() => return Ok(()),
                Some((head, body)) => format!("it answered {}", describe_response(&head, &body)),
                None => "the connection broke".into(),
            };
            Err(reset
                .origin
                .error(format!("the agent's server cannot be reset: {how}"))
                .hint("have the server answer this request with a 2xx, or leave `reset` out")
                .into())
        };
        let ended = async {
            let cause = self.exited().await?;
            let error = server.origin.error(format!("the agent's server never became ready: {cause}"));
            Err(error.hint(ENDED_HINT).into())
        };
        let mut proxy = self.instance.launcher.proxy(session, &self.instance.listeners[0].sockets)?;
        let prepared = tokio::select! {
            biased;
            prepared = proxy.serve_during(work) => prepared,
            ended = ended => ended,
        };
        self.log.lock().clear();
        proxy.close().await.and(prepared)
    }

    /// Sends the server a task, and returns how that request ended.
    pub async fn deliver(
        &self,
        session: &Arc<impl AgentSession>,
        conversation: &Conversation,
        Delivery { task, turn, run, is_repeat, is_repeated }: Delivery<'_>,
    ) -> Result<Ending> {
        let server = server_of(session.target());
        let mut request =
            self.request(&server.request, conversation.begin_turn(turn, &task), turn, is_repeat)?;
        if let Some(run) = run {
            request.headers = request.headers.with(RUN_HEADER, run)?;
        }
        let problem = match self.send(session, &request).await {
            None => "the agent's server broke the connection".into(),
            Some((head, body)) if BUSY_STATUSES.contains(&head.status) && is_repeated() => {
                return Ok(Ending::with_answer(Outcome::Answered, describe_response(&head, &body)));
            }
            Some((head, body)) if !head.is_success() => {
                format!("the agent answered {}", describe_response(&head, &body))
            }
            Some((head, body)) => match server.answer(&head.headers, &body) {
                Ok(answer) => {
                    conversation.note_answer(turn, &answer, &body);
                    return Ok(Ending::with_answer(Outcome::Answered, answer));
                }
                // A server may acknowledge a repeat with no answer.
                Err(_) if is_repeated() => return Ok(Ending::with_answer(Outcome::Answered, body)),
                Err(flaw) => format!("the agent's response has {flaw}: {}", describe_response(&head, &body)),
            },
        };
        let cause = tokio::select! {
            biased;
            cause = self.exited() => cause?,
            () = sleep_ms(3 * ERROR_LOG_WAIT_MS) => self.instance.launcher.with_error_line(problem, &self.log.lock()),
        };
        Ok(Ending::with_cause(Outcome::Crashed, cause))
    }

    /// Waits until a server that has answered is quiet. If it ends first, that is a crash whatever its exit code.
    pub async fn linger(&self, session: &Arc<impl AgentSession>) -> Result<Option<Ending>> {
        let linger_ms = server_of(session.target()).linger_ms;
        tokio::select! {
            biased;
            cause = self.exited() => Ok(Some(Ending::with_cause(Outcome::Crashed, format!("after its answer, {}", cause?)))),
            () = session.wait_until_quiet(linger_ms, self.instance.time.as_ref()) => Ok(None),
        }
    }
}
