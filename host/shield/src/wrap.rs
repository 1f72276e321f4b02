//! Runs one command behind shield, as a single run.

use std::ffi::OsString;
use std::io::{IsTerminal, Read, Write};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::http::Disconnected;
use bulwark_core::run::RunScope;
use bulwark_core::trace::{Ending, Outcome};
use bulwark_http::{ProxyHandler, ProxyRequest, ResponseFuture};
use bulwark_native::SHIELD_HOST;
use futures::FutureExt;
use futures::future::FusedFuture;
use http::Uri;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::ChildStdout;
use tokio::time::timeout;

use crate::launch::Launch;
use crate::refusal::ShieldReply;
use crate::shield::{Shield, ShieldRun, block_on};
use crate::signals::{ShutdownSignals, exit_code};
use crate::tools::read_message;

pub(crate) const CONVERSATION_HINT: &str = "remove `run` from [agent] and prove the fixes again, or run shield as a server and open the runs yourself";
const STOPPED_EXIT_CODE: u8 = 1;
/// How long to wait for the rest of stdout, which a child of the command may be holding open.
const OUTPUT_WAIT: Duration = Duration::from_secs(2);

struct WrappedCommand {
    shield: Shield,
    run: Arc<ShieldRun>,
}

impl ProxyHandler for WrappedCommand {
    fn refuse_tunnel(&self, origin: &Uri) -> Option<ResponseFuture> {
        self.shield.refuse_tunnel(origin)
    }

    fn answer(self: &Arc<Self>, service: Option<usize>, request: ProxyRequest) -> ResponseFuture {
        let this = self.clone();
        async move { this.shield.respond(request, |request| this.relay(service, request)).await }.boxed()
    }

    fn is_interrupted(&self) -> bool {
        self.run.production.check_running().is_err()
    }

    fn exceeded(&self, what: &str) {
        self.shield.log(&format!("a connection was dropped, since the agent {what}"));
    }

    fn fail(&self, error: anyhow::Error) {
        self.shield.log(&format!("{error:#}"));
    }
}

/// Decodes a task or an answer and trims its line end, since the fixes were proven on text without one.
fn trimmed_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches(['\n', '\r']).into()
}

fn read_task(shield: &Shield, fix: &str) -> Result<Vec<u8>, InputError> {
    let (mut task, max_bytes) = (Vec::new(), shield.target().limits.output_bytes);
    if std::io::stdin().is_terminal() {
        shield.log("type the task, and end it with Ctrl-D");
    }
    let read = std::io::stdin().take(max_bytes + 1).read_to_end(&mut task);
    if read.map_err(|error| InputError::new(format!("cannot read the task: {error}")))? as u64 > max_bytes {
        return Err(InputError::new(format!("the task is over {max_bytes} bytes (limits.output_bytes)"))
            .hint("shorten the task, or raise that limit in bulwark.toml"));
    }
    if task.trim_ascii().is_empty() {
        let error = InputError::new(format!("the fix `{fix}` needs the task, and stdin holds none"));
        return Err(error.hint("pipe the task in, as a trial does"));
    }
    Ok(task)
}

/// Buffers stdout for the fixes. Past `max_bytes` it passes everything through, and `held` is `None`.
async fn buffer_stdout(stdout: Option<ChildStdout>, max_bytes: u64, held: &mut Option<Vec<u8>>) {
    let (Some(mut stdout), Some(bytes)) = (stdout, held.as_mut()) else { return };
    let _ = (&mut stdout).take(max_bytes + 1).read_to_end(bytes).await;
    if let Some(start) = held.take_if(|bytes| bytes.len() as u64 > max_bytes) {
        let _ = tokio::io::copy(&mut AsyncReadExt::chain(&start[..], stdout), &mut tokio::io::stdout()).await;
    }
}

/// Runs the command, and returns the exit code. `program` is Bulwark's own.
pub fn wrap(shield: Shield, program: &Path, arguments: &[OsString], run_id: Option<String>) -> Result<u8> {
    let agent = &shield.target().agent;
    if agent.run == RunScope::Conversation {
        let message = "around a command, each start is one run, and not each conversation";
        return Err(agent.origin.key("run").error(message).hint(CONVERSATION_HINT).into());
    }
    let task = shield.fix_needing_task().map(|fix| read_task(&shield, fix)).transpose()?;
    let launch = Launch::listen(shield.target(), program)?;
    block_on(async {
        let wrapped =
            Arc::new(WrappedCommand { run: shield.open_run(run_id, Vec::new(), None).into(), shield });
        let (mut proxy, mut signals) =
            (launch.launcher.proxy(&wrapped, &launch.sockets)?, ShutdownSignals::new()?);
        let (code, printed) =
            proxy.serve_during(wrapped.run_command(&launch, arguments, task, &mut signals)).await?;
        proxy.drain().await?;
        wrapped.shield.services.tools.abandon_all();
        let code = wrapped.conclude(code, printed).await;
        tokio::select! {
            biased;
            _ = signals.next() => {}
            _ = timeout(wrapped.shield.settings.drain_limit, wrapped.run.production.settle()) => {}
        }
        if !wrapped.run.production.is_settled() {
            wrapped.shield.log("a request was still in flight, and may or may not have been carried out");
        }
        proxy.close().await.unwrap_or_else(|error| wrapped.fail(error));
        Ok(code)
    })
}

impl WrappedCommand {
    async fn relay(&self, service: Option<usize>, request: ProxyRequest) -> ShieldReply {
        let uri = request.uri().clone();
        if uri.host() == Some(SHIELD_HOST) {
            return self.shield.answer_tool(read_message(request).await?, |_| Ok(self.run.clone())).await;
        }
        let service = service.map_or_else(|| self.shield.service_at(request.method().as_str(), &uri), Ok)?;
        let reply = match self.shield.receive(service, uri.path(), request).await {
            Ok(received) => self.shield.forward(&self.run, received).await,
            Err(refusal) => Err(refusal),
        };
        // The command is about to be killed, so there is no refusal to log.
        if self.is_interrupted() { Ok(Err(Disconnected)) } else { reply }
    }

    /// Runs the command. Returns its exit code, and its stdout if that was buffered.
    async fn run_command(
        &self,
        launch: &Launch,
        arguments: &[OsString],
        task: Option<Vec<u8>>,
        signals: &mut ShutdownSignals,
    ) -> Result<(u8, Option<Vec<u8>>)> {
        let mut input = None;
        if let Some(raw) = task {
            let task = trimmed_text(&raw);
            let Ok(passed) = self.run.production.begin_turn(task.clone()).await else {
                return Ok((STOPPED_EXIT_CODE, Some(Vec::new())));
            };
            input = Some(if passed == task { raw } else { passed.into() });
        }
        let piped_if = |is_piped: bool| if is_piped { Stdio::piped() } else { Stdio::inherit() };
        let (mut child, group) = launch.spawn(self.shield.target(), arguments, None, |command| {
            command
                .stdin(piped_if(input.is_some()))
                .stdout(piped_if(self.shield.fix_needing_outcome().is_some()));
        })?;
        if let Some((mut stdin, input)) = child.stdin.take().zip(input) {
            tokio::spawn(async move { stdin.write_all(&input).await });
        }
        let mut printed = Some(Vec::new());
        let status = {
            let output =
                buffer_stdout(child.stdout.take(), self.shield.target().limits.output_bytes, &mut printed);
            let (mut output, mut is_killed) = (std::pin::pin!(output.fuse()), false);
            let status = loop {
                tokio::select! {
                    biased;
                    () = self.run.production.halted(), if !is_killed => {
                        group.kill(&mut child);
                        is_killed = true;
                    }
                    status = child.wait() => break status?,
                    signal = signals.next() => group.forward(signal),
                    () = &mut output => {}
                }
            };
            if !output.is_terminated() {
                let _ = timeout(OUTPUT_WAIT, output).await;
            }
            status
        };
        Ok((exit_code(status), printed))
    }

    /// Passes the outcome through the fixes, prints the resulting answer, and returns the exit code.
    async fn conclude(&self, code: u8, printed: Option<Vec<u8>>) -> u8 {
        let printed = printed.unwrap_or_else(|| {
            self.shield.log("the answer is over limits.output_bytes, so it passed the fixes unread; raise that limit to have them check it");
            Vec::new()
        });
        let own = match code {
            0 => Ending::with_answer(Outcome::Answered, trimmed_text(&printed)),
            code => Ending::with_cause(Outcome::Crashed, format!("the agent exited with code {code}")),
        };
        let ending = self.run.production.close(own.clone()).await;
        let (code, output) = match ending.cause {
            _ if ending == own && !self.is_interrupted() => (code, printed),
            None => (0, format!("{}\n", ending.answer).into()),
            Some(cause) => {
                self.shield.log(&format!("the run has ended: {cause}"));
                (STOPPED_EXIT_CODE, Vec::new())
            }
        };
        let mut stdout = std::io::stdout();
        let _ = stdout.write_all(&output).and_then(|()| stdout.flush());
        code
    }
}
