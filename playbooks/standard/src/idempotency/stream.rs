//! The reply to a JSON-RPC write that comes as an event stream. Its 200 says nothing: the result is its last event,
//! and before that a server may report progress, or ask the agent a question and wait for the answer.

use bulwark_protocols::json::Json;
use bulwark_protocols::sse;
use bulwark_sdk::layer::{Failure, Response, timeout_ms};
use futures::{StreamExt, stream};

use crate::body::{Read, Reader, resume};

/// A stream that holds only its result ends within this time of its first piece.
const END_WAIT_MS: u64 = 50;

/// The whole stream if it ends with its first piece, so that the reply can be kept. Otherwise it is not held back.
pub async fn read(reader: Reader, Response { head, body }: Response) -> Result<Read, Failure> {
    let mut chunks = body.into_chunks();
    let mut first = chunks.next().await.transpose()?.unwrap_or_default();
    let mut has_ended = false;
    let rest = async {
        while reader.fits(&first) {
            match chunks.next().await {
                Some(chunk) => first.extend(chunk?),
                None => {
                    has_ended = true;
                    break;
                }
            }
        }
        Ok(())
    };
    // Dropping a read could lose its chunk, but `chunks` keeps the read in progress.
    timeout_ms(END_WAIT_MS, rest).await.transpose()?;
    Ok(if has_ended {
        Read::Whole(head, first)
    } else {
        Read::Unread(Response::streamed(head, resume(first, chunks)))
    })
}

/// Calls `end` exactly once, with whether the agent got the result.
struct Delivery<F: FnOnce(bool)>(Option<F>);

impl<F: FnOnce(bool)> Drop for Delivery<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|end| end(false));
    }
}

/// Passes the stream on, and tells `end` whether the agent got the result, as soon as that is known.
pub fn follow(Response { head, body }: Response, end: impl FnOnce(bool) + 'static) -> Response {
    let start = (body.into_chunks(), Delivery(Some(end)), Vec::new());
    let chunks = stream::unfold(start, |(mut chunks, mut delivery, mut unchecked)| async move {
        // The next piece is asked for only once the last has been taken.
        if let Some(line_end) = unchecked.iter().rposition(|byte| *byte == b'\n') {
            let lines: Vec<u8> = unchecked.drain(..line_end).collect();
            if lines.split(|byte| *byte == b'\n').any(is_result) {
                delivery.0.take().into_iter().for_each(|end| end(true));
            }
        }
        let chunk = chunks.next().await?;
        if let (Ok(chunk), Some(_)) = (&chunk, &delivery.0) {
            unchecked.extend(chunk);
        }
        Some((chunk, (chunks, delivery, unchecked)))
    });
    Response::streamed(head, chunks)
}

fn is_result(line: &[u8]) -> bool {
    let message = sse::data(line).and_then(Json::parse);
    message.is_some_and(|message| message.get("result").or(message.get("error")).is_some())
}
