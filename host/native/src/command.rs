//! An agent that is an ordinary program: the task on stdin, the answer on stdout, and a process for each turn.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bulwark_core::trace::{Ending, Outcome};
use futures::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{ChildStderr, ChildStdout};
use uuid::Uuid;

use crate::launch::{Launcher, StartedAgent};
use crate::session::AgentSession;
use crate::supervisor_messages::ExitReport;

pub async fn run_turns(
    launcher: &Launcher,
    session: &Arc<impl AgentSession>,
    mut task: String,
) -> Result<Ending> {
    let (conversation, mut turn) = (Uuid::new_v4().to_string(), 1);
    loop {
        let variables = [("BULWARK_CONVERSATION", &*conversation), ("BULWARK_TURN", &turn.to_string())];
        let agent = launcher.start(session.target(), task, &variables)?;
        let ending = run_process(launcher, session, agent).await?;
        if ending.outcome != Outcome::Answered {
            return Ok(ending);
        }
        let Some(next) = session.next_turn(&ending.answer).await else { return Ok(ending) };
        (task, turn) = (next, turn + 1);
    }
}

async fn run_process(
    launcher: &Launcher,
    session: &Arc<impl AgentSession>,
    StartedAgent { mut process, sockets, .. }: StartedAgent,
) -> Result<Ending> {
    let mut proxy = launcher.proxy(session, &sockets)?;
    let stdout = ChildStdout::from_std(process.supervisor.stdout.take().expect("piped"))?;
    let stderr = ChildStderr::from_std(process.supervisor.stderr.take().expect("piped"))?;
    let (mut printed, mut logged) = (Vec::new(), Vec::new());
    let report = {
        let output = async {
            tokio::join!(capture(stdout, &mut printed, session), capture(stderr, &mut logged, session))
        };
        let mut output = std::pin::pin!(futures::future::maybe_done(output));
        let kill = session.interrupted().map(|()| process.kill());
        let report = tokio::select! {
            biased;
            report = proxy.serve_during(process.wait()) => report?,
            never = kill.then(|()| std::future::pending()) => never,
            never = output.as_mut().then(|()| std::future::pending()) => never,
        };
        // Every writer is dead by now, unless one escaped its supervisor.
        let _ = tokio::time::timeout(Duration::from_secs(2), output).await;
        report
    };
    proxy.drain().await?;
    proxy.close().await?;
    let answer = String::from_utf8_lossy(&printed).trim_end_matches(['\n', '\r']).to_owned();
    if let ExitReport::Exited(0) = report {
        return Ok(Ending::with_answer(Outcome::Answered, answer));
    }
    let cause = launcher.describe_exit(session.target(), report, &logged)?;
    Ok(Ending { answer, ..Ending::with_cause(Outcome::Crashed, cause) })
}

async fn capture(stream: impl AsyncRead + Unpin, bytes: &mut Vec<u8>, session: &Arc<impl AgentSession>) {
    let limit = session.target().limits.output_bytes;
    if stream.take(limit + 1).read_to_end(bytes).await.is_ok_and(|read| read as u64 > limit) {
        session.exceeded(&format!("wrote more than {limit} bytes of output (limits.output_bytes)"));
    }
}
