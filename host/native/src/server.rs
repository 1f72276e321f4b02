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
use bulwark_core::server::{Prompt, Server};
use bulwark_core::trace::{Ending, Outcome};
use bulwark_http::loopback;
use bulwark_http::proxy::Front;
use bulwark_redact::without_secrets;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::launch::{Launch, Reach, Started, conversation_id};
use crate::stage::Stage;

const READY_POLL: Duration = Duration::from_millis(20);
/// How long to wait after a broken connection, since a server logs its error or exits just afterwards.
const LAST_WORDS_WAIT: Duration = Duration::from_millis(100);
const LOG_BYTES: usize = 64 * 1024;
const EXCERPT_CHARS: usize = 200;

/// The fixed ports in use by workers that share the machine's network.
static CLAIMED: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

struct Claim(u16);

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.lock().expect("no holder panics").remove(&self.0);
    }
}

/// Reserves a fixed port, or fails if it is in use. Its owner could be the real agent, with real keys.
fn claim(server: &Server, port: u16) -> Result<Claim> {
    if TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
        && CLAIMED.lock().expect("no holder panics").insert(port)
    {
        return Ok(Claim(port));
    }
    let error = server.origin.key("port").error(format!("the port {port} is in use"));
    Err(error
        .hint(
            "leave `port` out, and have the server listen on {port} or $PORT; or free it, and use `--jobs 1`",
        )
        .into())
}

pub struct Worker {
    started: Started,
    /// The end of the server's stdout and stderr.
    log: Arc<Mutex<Vec<u8>>>,
    _claim: Option<Claim>,
}

fn keep_the_end(mut stream: impl Read + Send + 'static, log: Arc<Mutex<Vec<u8>>>) {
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

fn outside_a_conversation(prompt: &Prompt) -> Result<Request> {
    Ok(prompt.fill([json!(""), Value::Null, conversation_id().into(), json!(0), json!([]), Value::Null])?)
}

fn described(head: &Head, body: &str) -> String {
    format!("{} {}", head.status, clip(&one_line(&without_secrets(body)), EXCERPT_CHARS)).trim_end().into()
}

impl Worker {
    pub fn start(launch: &Launch, target: &Target, server: &Server) -> Result<Self> {
        let shared_port = server.port.filter(|_| launch.reach != Reach::Isolated);
        let claim = shared_port.map(|port| claim(server, port)).transpose()?;
        let (mut started, log) = (launch.start(target, String::new(), &[])?, Arc::default());
        keep_the_end(started.process.supervisor.stdout.take().expect("piped"), Arc::clone(&log));
        keep_the_end(started.process.supervisor.stderr.take().expect("piped"), Arc::clone(&log));
        Ok(Self { started, log, _claim: claim })
    }

    /// Whether the server is still running. Also drops the connections that it made between trials.
    pub fn is_fit(&mut self) -> bool {
        self.started.sockets.iter().for_each(|(socket, _)| while socket.accept().is_ok() {});
        !self.started.process.has_ended()
    }

    fn log(&self) -> Vec<u8> {
        self.log.lock().expect("no holder panics").clone()
    }

    pub fn with_last_words(&self, launch: &Launch, how: String) -> String {
        launch.with_last_words(how, &self.log())
    }

    /// Sends a request to the server. Returns `None` if the connection broke or the response was too large.
    async fn ask(&self, stage: &impl Stage, request: &Request) -> Option<(Head, String)> {
        let Started { process, port, .. } = &self.started;
        let response =
            loopback::send(process.connect(*port)?, &format!("127.0.0.1:{port}"), request).await.ok()?;
        let mut headers = Headers::from_map(response.headers()).unwrap_or_default();
        let (status, limit) = (response.status().as_u16(), stage.target().limits.output_bytes);
        let body = Limited::new(response.into_body(), limit as usize).collect().await;
        if body.as_ref().is_err_and(|error| error.is::<LengthLimitError>()) {
            stage.exceeded(&format!("gave an answer of more than {limit} bytes (limits.output_bytes)"));
        }
        let body = headers.unpack(body.ok()?.to_bytes().into(), limit).ok()?;
        Some((Head { status, headers }, String::from_utf8_lossy(&body).into()))
    }

    /// Waits until the server is ready, unless it `is_warm`, and resets it.
    pub async fn prepare(
        &self,
        launch: &Launch,
        stage: &impl Stage,
        server: &Server,
        is_warm: bool,
    ) -> Result<()> {
        let process = &self.started.process;
        let is_ready = async || match &server.ready {
            _ if is_warm => anyhow::Ok(true),
            None => Ok(process.connect(self.started.port).is_some()),
            Some(prompt) => Ok(self
                .ask(stage, &outside_a_conversation(prompt)?)
                .await
                .is_some_and(|(head, _)| head.is_success())),
        };
        let work = async {
            while !is_ready().await? {
                sleep(READY_POLL).await;
            }
            let Some(reset) = &server.reset else { return Ok(()) };
            let how = match self.ask(stage, &outside_a_conversation(reset)?).await {
                Some((head, _)) if head.is_success() => return Ok(()),
                Some((head, body)) => format!("it answered {}", described(&head, &body)),
                None => "the connection broke".into(),
            };
            Err(reset.origin.error(format!("the agent's server cannot be reset: {how}")).into())
        };
        let ended = async {
            let report = process.report().await?;
            sleep(LAST_WORDS_WAIT).await;
            let cause = launch.downfall(stage.target(), report, &self.log())?;
            let error = server.origin.error(format!("the agent's server never became ready: {cause}"));
            Err(error.hint("its command must stay in the foreground, and it gets only the variables in `env` and `pass_env`").into())
        };
        let mut front = Front::open(stage, &self.started.sockets, &launch.kit.authority)?;
        let prepared = tokio::select! {
            biased;
            prepared = front.during(work) => prepared,
            ended = ended => ended,
        };
        front.close().await.and(prepared)
    }

    /// Runs a conversation with the server, and serves its calls. Returns `None` if it was interrupted.
    pub async fn converse(
        &self,
        launch: &Launch,
        stage: &impl Stage,
        server: &Server,
        task: String,
    ) -> Result<Option<Ending>> {
        self.log.lock().expect("no holder panics").clear();
        let mut front = Front::open(stage, &self.started.sockets, &launch.kit.authority)?;
        let ending = tokio::select! {
            biased;
            () = stage.interrupted() => None,
            ending = front.during(self.take_turns(launch, stage, server, task)) => Some(ending?),
        };
        if ending.is_none() {
            // Kill the server before closing its connections, or it would react to their closing.
            self.started.process.dismiss();
            let _ = self.started.process.report().await;
        }
        front.close().await.map(|()| ending)
    }

    async fn take_turns(
        &self,
        launch: &Launch,
        stage: &impl Stage,
        server: &Server,
        mut task: String,
    ) -> Result<Ending> {
        let (conversation, mut messages, mut previous) = (conversation_id(), Vec::new(), Value::Null);
        loop {
            messages.push(json!({"role": "user", "content": task}));
            let (task_json, turn) =
                (serde_json::from_str(&task).unwrap_or_default(), messages.len().div_ceil(2));
            let variables =
                [task.into(), task_json, json!(conversation), turn.into(), json!(messages), previous];
            let response = self.ask(stage, &server.request.fill(variables)?).await;
            let answer = match &response {
                Some((head, body)) if head.is_success() => server
                    .answer(&head.headers, body)
                    .map_err(|flaw| format!("the agent's response has {flaw}: {}", described(head, body))),
                Some((head, body)) => Err(format!("the agent answered {}", described(head, body))),
                None => Err("the agent's server broke the connection".into()),
            };
            let answer = match answer {
                Ok(answer) => answer,
                Err(how) => return self.crash(launch, stage.target(), how).await,
            };
            let Some(next) = stage.next_turn(&answer).await else {
                sleep(Duration::from_millis(server.linger_ms)).await;
                return Ok(Ending::with_answer(Outcome::Answered, answer));
            };
            messages.push(json!({"role": "assistant", "content": answer}));
            (task, previous) =
                (next, response.and_then(|(_, body)| serde_json::from_str(&body).ok()).unwrap_or_default());
        }
    }

    async fn crash(&self, launch: &Launch, target: &Target, how: String) -> Result<Ending> {
        let cause = match timeout(LAST_WORDS_WAIT, self.started.process.report()).await {
            Ok(report) => launch.downfall(target, report?, &self.log())?,
            Err(_) => self.with_last_words(launch, how),
        };
        Ok(Ending::with_cause(Outcome::Crashed, cause))
    }
}
