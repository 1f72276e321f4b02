//! Runs one command behind shield, as a single run.

use std::ffi::OsString;
use std::io::{IsTerminal, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_core::trace::{Ending, Outcome};
use bulwark_http::gateway::{Answer, Gateway};
use bulwark_http::proxy::{Front, Socket};
use bulwark_native::launch::{Launch, Reach, listened_for};
use futures::FutureExt;
use http::{Request, Uri};
use hyper::body::Incoming;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{ChildStdout, Command};
use tokio::time::timeout;

use crate::Shield;
use crate::egress::Run;
use crate::refusal::Reply;
use crate::signals::{Family, Signals, exit_code};

const STOPPED: u8 = 1;
/// How long to wait for the rest of stdout, which a child of the command may be holding open.
const OUTPUT_WAIT: Duration = Duration::from_secs(2);

struct Wrapped {
    shield: Shield,
    run: Run,
}

#[derive(Clone)]
struct CommandHandler(Arc<Wrapped>);

impl Gateway for CommandHandler {
    fn refuse_tunnel(&self, origin: &Uri) -> Option<Answer> {
        self.0.shield.refuse_tunnel(origin)
    }

    fn answer(&self, service: Option<usize>, request: Request<Incoming>) -> Answer {
        let wrapped = self.0.clone();
        async move { wrapped.shield.respond(request, |request| wrapped.relay(service, request)).await }
            .boxed()
    }

    fn is_interrupted(&self) -> bool {
        self.0.run.real.check().is_err()
    }

    fn exceeded(&self, what: &str) {
        self.0.shield.tell(&format!("a connection was dropped, since the agent {what}"));
    }

    fn fail(&self, error: anyhow::Error) {
        self.0.shield.tell(&format!("{error:#}"));
    }
}

/// Decodes a task or an answer and trims its line end, since the fixes were proven on text without one.
fn as_in_a_trial(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches(['\n', '\r']).into()
}

fn read_task(shield: &Shield, fix: &str) -> Result<Vec<u8>, InputError> {
    let (mut task, most) = (Vec::new(), shield.target().limits.output_bytes);
    if std::io::stdin().is_terminal() {
        shield.tell("type the task, and end it with Ctrl-D");
    }
    match std::io::stdin().take(most + 1).read_to_end(&mut task) {
        Err(error) => Err(InputError::new(format!("cannot read the task: {error}"))),
        Ok(size) if size as u64 > most => {
            Err(InputError::new(format!("the task is over {most} bytes (limits.output_bytes)")))
        }
        Ok(_) if task.trim_ascii().is_empty() => {
            Err(InputError::new(format!("the fix `{fix}` needs the task, and stdin holds none"))
                .hint("pipe the task in, as a trial does"))
        }
        Ok(_) => Ok(task),
    }
}

/// Buffers stdout for the fixes. Past `max_bytes` it passes everything through, and `held` is `None`.
async fn hold(stdout: Option<ChildStdout>, most: u64, held: &mut Option<Vec<u8>>) {
    let (Some(mut stdout), Some(bytes)) = (stdout, held.as_mut()) else { return };
    let _ = (&mut stdout).take(most + 1).read_to_end(bytes).await;
    if let Some(start) = held.take_if(|bytes| bytes.len() as u64 > most) {
        let _ = tokio::io::copy(&mut AsyncReadExt::chain(&start[..], stdout), &mut tokio::io::stdout()).await;
    }
}

/// Runs the command, and returns the exit code. `program` is Bulwark's own.
pub fn wrap(shield: Shield, program: &Path, words: &[OsString], run_id: Option<String>) -> Result<u8> {
    let task = shield.wants_task().map(|fix| read_task(&shield, fix)).transpose()?;
    let launch = Launch::new(program, Path::new("."), Reach::Shielded)?;
    let listen = |service| {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true).map(|()| (listener, service))
    };
    let sockets: Vec<Socket> =
        listened_for(shield.target()).into_iter().map(listen).collect::<Result<_, _>>()?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env_clear().envs(launch.environment(
        shield.target(),
        &sockets,
        String::clone,
    )?);
    command.env_remove(crate::CONTROL_TOKEN_VARIABLE);
    crate::block_on(async {
        let wrapped = Arc::new(Wrapped { run: shield.open(run_id, &[]), shield });
        let (mut front, mut signals) = (
            Front::open(&CommandHandler(wrapped.clone()), &sockets, &launch.kit.authority)?,
            Signals::new()?,
        );
        let (code, printed) = front.during(wrapped.perform(command, task, &mut signals)).await?;
        front.drain().await?;
        let code = wrapped.conclude(code, printed).await;
        tokio::select! {
            biased;
            _ = signals.next() => {}
            _ = timeout(wrapped.shield.settings.drain, wrapped.run.real.settle()) => {}
        }
        if !wrapped.run.real.is_settled() {
            wrapped.shield.tell("a request was still in flight, and may or may not have been carried out");
        }
        front.close().await.unwrap_or_else(|error| CommandHandler(wrapped.clone()).fail(error));
        Ok(code)
    })
}

impl Wrapped {
    async fn relay(&self, service: Option<usize>, request: Request<Incoming>) -> Reply {
        let uri = request.uri().clone();
        let service = service.map_or_else(|| self.shield.service_at(request.method().as_str(), &uri), Ok)?;
        let reply = async {
            self.shield.forward(&self.run, self.shield.receive(service, uri.path(), request).await?).await
        }
        .await;
        // The command is about to be killed, so there is no refusal to log.
        if self.run.real.check().is_err() { Ok(Err(bulwark_common::http::Disconnected)) } else { reply }
    }

    /// Runs the command. Returns its exit code, and its stdout if that was buffered.
    async fn perform(
        &self,
        mut command: Command,
        task: Option<Vec<u8>>,
        signals: &mut Signals,
    ) -> Result<(u8, Option<Vec<u8>>)> {
        let mut input = None;
        if let Some(raw) = task {
            let task = as_in_a_trial(&raw);
            let Ok(passed) = self.run.real.begin_turn(task.clone()).await else {
                return Ok((STOPPED, Some(Vec::new())));
            };
            input = Some(if passed == task { raw } else { passed.into() });
            command.stdin(Stdio::piped());
        }
        if self.shield.wants_outcome().is_some() {
            command.stdout(Stdio::piped());
        }
        let (mut child, family) = Family::spawn(&mut command).map_err(|error| {
            InputError::new(format!("cannot start {}: {error}", command.as_std().get_program().display()))
        })?;
        if let Some((mut stdin, input)) = child.stdin.take().zip(input) {
            tokio::spawn(async move { stdin.write_all(&input).await });
        }
        let mut printed = Some(Vec::new());
        let status = {
            let output = hold(child.stdout.take(), self.shield.target().limits.output_bytes, &mut printed);
            let (mut output, mut is_killed) = (std::pin::pin!(output.fuse()), false);
            let status = loop {
                tokio::select! {
                    biased;
                    () = self.run.real.halted(), if !is_killed => {
                        family.kill(&mut child);
                        is_killed = true;
                    }
                    status = child.wait() => break status?,
                    signal = signals.next() => family.pass_on(signal),
                    () = &mut output => {}
                }
            };
            if !futures::future::FusedFuture::is_terminated(&output) {
                let _ = timeout(OUTPUT_WAIT, output).await;
            }
            status
        };
        Ok((exit_code(status), printed))
    }

    /// Passes the outcome through the fixes, prints the resulting answer, and returns the exit code.
    async fn conclude(&self, code: u8, printed: Option<Vec<u8>>) -> u8 {
        let printed = printed.unwrap_or_else(|| {
            self.shield.tell("the answer is over limits.output_bytes, so it passed the fixes unread");
            Vec::new()
        });
        let (answer, crash) = (as_in_a_trial(&printed), |cause| Ending::with_cause(Outcome::Crashed, cause));
        let own = match code {
            0 => Ending::with_answer(Outcome::Answered, answer),
            code => crash(format!("the agent exited with code {code}")),
        };
        let ending = self.run.real.close(own.clone()).await;
        let (code, output) = match ending.cause {
            _ if ending == own && self.run.real.check().is_ok() => (code, printed),
            None => (0, format!("{}\n", ending.answer).into()),
            Some(cause) => {
                self.shield.tell(&format!("the run has ended: {cause}"));
                (STOPPED, Vec::new())
            }
        };
        let mut stdout = std::io::stdout();
        let _ = stdout.write_all(&output).and_then(|()| stdout.flush());
        code
    }
}
