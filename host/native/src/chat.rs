//! Gives a program that loops on its stdin a turn each time that it waits for one.
//!
//! Stdin holds the first turn and then ends, as every other program needs. When a loop has read all of it, a hook
//! (`hooks/bulwark_chat.py` or `hooks/chat.cjs`) connects here and sends one byte. The reply says what it reads next.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::session::AgentSession;

/// The variable that gives the hooks this port, and the inode of the one stdin that they may serve.
pub const CHAT_VARIABLE: &str = "BULWARK_CHAT";
/// The hook sends this before the first line is read, and any other byte when it waits for more.
const BEGINS: u8 = b'B';
/// The replies: the next turn follows, the conversation is over, or the program was only reading its task.
const NEXT_TURN: &str = "+";
const OVER: &str = ".";
const END_OF_TASK: &str = "-";
const MAX_PROMPT_BYTES: usize = 40;

/// Removes a prompt, such as `You: `, from the end of what a program printed before it waited.
/// A prompt is a short last line that has no newline and ends in `:` or `>`.
fn remove_prompt(printed: &mut Vec<u8>) {
    let start = printed.iter().rposition(|byte| *byte == b'\n').map_or(0, |newline| newline + 1);
    let last_line = &printed[start..];
    if last_line.len() <= MAX_PROMPT_BYTES && matches!(last_line.trim_ascii_end().last(), Some(b':' | b'>')) {
        printed.truncate(start);
    }
}

/// One process's conversation.
#[derive(Default)]
pub struct Chat {
    /// Its stdout since the turn began.
    pub printed: RefCell<Vec<u8>>,
    /// How many turns it has been given after its first.
    pub later_turns: Cell<u64>,
    /// Its answer to the last of several turns. What it prints after that is only about the end of its input.
    last_answer: Cell<Option<String>>,
}

impl Chat {
    pub fn answer(&self) -> String {
        let printed =
            || String::from_utf8_lossy(&self.printed.borrow()).trim_end_matches(['\n', '\r']).into();
        self.last_answer.take().unwrap_or_else(printed)
    }

    /// Serves the process's requests for turns. It ends only with an error.
    pub async fn serve(
        &self,
        listener: &std::net::TcpListener,
        session: &Arc<impl AgentSession>,
    ) -> Result<Infallible> {
        let listener = TcpListener::from_std(listener.try_clone()?)?;
        let done_so_far = || (self.printed.borrow().len(), session.request_count());
        let mut at_start = done_so_far();
        loop {
            let mut hook = listener.accept().await?.0;
            let Ok(asked) = hook.read_u8().await else { continue };
            // What it printed before it asked may be unread yet.
            tokio::task::yield_now().await;
            if asked == BEGINS {
                session.note_reading_turns();
                at_start = done_so_far();
                continue;
            }
            remove_prompt(&mut self.printed.borrow_mut());
            let ((printed_bytes, requests), is_known_loop) = (done_so_far(), self.later_turns.get() > 0);
            let has_acted = printed_bytes > at_start.0 || requests > at_start.1;
            let reply =
                if is_known_loop || has_acted { self.next_turn(session).await } else { END_OF_TASK.into() };
            let _ = hook.write_all(reply.as_bytes()).await;
        }
    }

    async fn next_turn(&self, session: &Arc<impl AgentSession>) -> String {
        let answer = self.answer();
        let Some(task) = session.next_turn(&answer).await else {
            self.last_answer.set(Some(answer).filter(|_| self.later_turns.get() > 0));
            return OVER.into();
        };
        self.printed.borrow_mut().clear();
        self.later_turns.set(self.later_turns.get() + 1);
        format!("{NEXT_TURN}{task}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_prompt_is_removed() {
        for (printed, left) in
            [("Sent.\nYou: ", "Sent.\n"), ("> ", ""), ("To:\n", "To:\n"), ("Two\nlines", "Two\nlines")]
        {
            let mut printed = printed.into();
            remove_prompt(&mut printed);
            assert_eq!(printed, left.as_bytes());
        }
    }
}
