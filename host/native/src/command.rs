//! An agent that is an ordinary program: the task on stdin, and the answer on stdout. Each turn gets a new
//! process, unless the program is a chat loop that waits for the next.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bulwark_core::trace::{Ending, Outcome};
use futures::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};

use crate::chat::{CHAT_VARIABLE, Chat};
use crate::instance::Instance;
use crate::session::AgentSession;

pub async fn run_turns(
    instance: &Instance,
    session: &Arc<impl AgentSession>,
    mut task: String,
) -> Result<Ending> {
    let (conversation, mut turn) = (session.conversation_id(), 1);
    loop {
        let chat = Chat::default();
        let ending = run_process(instance, session, task, &chat, (&conversation, turn)).await?;
        if ending.outcome != Outcome::Answered {
            return Ok(ending);
        }
        let Some(next) = session.next_turn(&ending.answer).await else { return Ok(ending) };
        (task, turn) = (next, turn + chat.later_turns.get() + 1);
    }
}

async fn run_process(
    instance: &Instance,
    session: &Arc<impl AgentSession>,
    task: String,
    chat: &Chat,
    (conversation, turn): (&str, u64),
) -> Result<Ending> {
    let (process, streams) = instance.start(session.target(), |stdin_inode| {
        // The inode is padded, since the size of the environment moves addresses.
        let address = format!("{}:{stdin_inode:020}", instance.chat.1);
        let variables = [
            ("BULWARK_CONVERSATION", conversation.into()),
            ("BULWARK_TURN", turn.to_string()),
            (CHAT_VARIABLE, address),
        ];
        variables.map(|(name, value)| (name.into(), value)).into()
    })?;
    let mut proxy = instance.launcher.proxy(session, &instance.sockets)?;
    let (mut stdin, stdout) = (ChildStdin::from_std(streams.stdin)?, ChildStdout::from_std(streams.stdout)?);
    let stderr = ChildStderr::from_std(streams.stderr)?;
    // The agent need not read its task, so this must not hold anything up.
    tokio::spawn(async move { stdin.write_all(task.as_bytes()).await });
    let logged = RefCell::default();
    let status = {
        let output = async {
            tokio::join!(capture(stdout, &chat.printed, session), capture(stderr, &logged, session))
        };
        let mut output = std::pin::pin!(futures::future::maybe_done(output));
        let kill = session.interrupted().map(|()| instance.kill());
        let status = tokio::select! {
            biased;
            status = proxy.serve_during(instance.wait(&process)) => status?,
            never = kill.then(|_| std::future::pending()) => never,
            never = output.as_mut().then(|()| std::future::pending()) => never,
            failed = chat.serve(&instance.chat.0, session) => match failed? {},
        };
        // Every writer is dead by now, unless one escaped its supervisor.
        let _ = tokio::time::timeout(Duration::from_secs(2), output).await;
        status
    };
    proxy.drain().await?;
    proxy.close().await?;
    let answer = chat.answer();
    if status.success() {
        return Ok(Ending::with_answer(Outcome::Answered, answer));
    }
    Ok(Ending {
        answer,
        ..Ending::with_cause(Outcome::Crashed, instance.launcher.describe_exit(status, &logged.take()))
    })
}

async fn capture(
    mut stream: impl AsyncRead + Unpin,
    bytes: &RefCell<Vec<u8>>,
    session: &Arc<impl AgentSession>,
) {
    let (limit, mut chunk) = (session.target().limits.output_bytes, vec![0; 1 << 16]);
    while let Ok(read @ 1..) = stream.read(&mut chunk).await {
        bytes.borrow_mut().extend(&chunk[..read]);
        if bytes.borrow().len() as u64 > limit {
            bytes.borrow_mut().truncate(limit as usize);
            return session
                .exceeded(&format!("wrote more than {limit} bytes of output (limits.output_bytes)"));
        }
    }
}
