//! An agent that is an ordinary program: the task on stdin, the answer on stdout, and a process for each turn.

use std::time::Duration;

use anyhow::Result;
use bulwark_core::trace::{Ending, Outcome};
use bulwark_http::proxy::Front;
use futures::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{ChildStderr, ChildStdout};

use crate::launch::{Launch, Started, conversation_id};
use crate::orders::Report;
use crate::stage::Stage;

pub async fn converse(launch: &Launch, stage: &impl Stage, mut task: String) -> Result<Ending> {
    let (conversation, mut turn) = (conversation_id(), 1);
    loop {
        let variables = [("BULWARK_CONVERSATION", conversation.clone()), ("BULWARK_TURN", turn.to_string())];
        let ending = perform(launch, stage, launch.start(stage.target(), task, &variables)?).await?;
        let next =
            if ending.outcome == Outcome::Answered { stage.next_turn(&ending.answer).await } else { None };
        let Some(next) = next else { return Ok(ending) };
        (task, turn) = (next, turn + 1);
    }
}

async fn perform(
    launch: &Launch,
    stage: &impl Stage,
    Started { mut process, sockets, .. }: Started,
) -> Result<Ending> {
    let mut front = Front::open(stage, &sockets, &launch.kit.authority)?;
    let stdout = ChildStdout::from_std(process.supervisor.stdout.take().expect("piped"))?;
    let stderr = ChildStderr::from_std(process.supervisor.stderr.take().expect("piped"))?;
    let (mut printed, mut logged) = (Vec::new(), Vec::new());
    let report = {
        let output =
            async { tokio::join!(capture(stdout, &mut printed, stage), capture(stderr, &mut logged, stage)) };
        let mut output = std::pin::pin!(futures::future::maybe_done(output));
        let dismiss = stage.interrupted().map(|()| process.dismiss());
        let report = tokio::select! {
            biased;
            report = front.during(process.report()) => report?,
            never = dismiss.then(|()| std::future::pending()) => never,
            never = output.as_mut().then(|()| std::future::pending()) => never,
        };
        // Every writer is dead by now, unless one escaped its supervisor.
        let _ = tokio::time::timeout(Duration::from_secs(2), output).await;
        report
    };
    front.drain().await?;
    front.close().await?;
    let answer = String::from_utf8_lossy(&printed).trim_end_matches(['\n', '\r']).to_owned();
    if let Report::Exited(0) = report {
        return Ok(Ending::with_answer(Outcome::Answered, answer));
    }
    Ok(Ending {
        answer,
        ..Ending::with_cause(Outcome::Crashed, launch.downfall(stage.target(), report, &logged)?)
    })
}

async fn capture(stream: impl AsyncRead + Unpin, bytes: &mut Vec<u8>, stage: &impl Stage) {
    let limit = stage.target().limits.output_bytes;
    if stream.take(limit + 1).read_to_end(bytes).await.is_ok_and(|read| read as u64 > limit) {
        stage.exceeded(&format!("wrote more than {limit} bytes of output (limits.output_bytes)"));
    }
}
