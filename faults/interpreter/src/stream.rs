//! The steps that act on a body while it flows. Each counts as a strike only once the stream gets far enough.

use std::rc::Rc;

use bulwark_protocols::framing::Framing;
use bulwark_sdk::layer::{Failure, sleep_ms};
use futures::{StreamExt, stream};

use crate::edit::Editor;
use crate::play;
use crate::sse::{self, Chunks};
use crate::step::Step;
use crate::trigger::Strike;

/// `rechunk` makes this many cuts in one body, and leaves the rest of it as it comes.
const MAX_CUTS: usize = 10_000;

/// Applies the editor's step, which is at `index` in its spec.
pub fn apply(
    strike: Rc<Strike>,
    index: usize,
    mut editor: Editor,
    framing: Framing,
    chunks: Chunks,
) -> Chunks {
    let (step, matching) = (editor.step.clone(), editor.matching.clone());
    strike.miss(format!("could not {step}: the body gave it nothing to act on"));
    let (mut untold, told_to) = (Some(step.to_string()), strike.clone());
    let mut hit = move || untold.take().iter().for_each(|what| told_to.hit(what));
    match step {
        Step::Rechunk { bytes, gap_ms, .. } => rechunk(chunks, bytes, gap_ms, hit),
        Step::SseInsert { after, frame } => sse::splice(chunks, framing, after, matching, move |rest| {
            hit();
            stream::iter([Ok(sse::reframe(framing, &frame))]).chain(rest).boxed_local()
        }),
        Step::SseCut { after, clean } => sse::splice(chunks, framing, after, matching, move |_| {
            hit();
            stream::iter((!clean).then_some(Err(Failure::Disconnected))).boxed_local()
        }),
        Step::SseStall { after, ms, heartbeat, every_ms } => {
            sse::splice(chunks, framing, after, matching, move |rest| {
                hit();
                stall(ms, heartbeat.map(|frame| sse::reframe(framing, &frame)).zip(every_ms))
                    .chain(rest)
                    .boxed_local()
            })
        }
        Step::SseDrop { after, count } => sse::rewrite(chunks, framing, matching, move |number, event| {
            if number > after && (number - after) as u64 <= count {
                hit();
                event.clear();
            }
        }),
        Step::SseRepeat { after } => sse::rewrite(chunks, framing, matching, move |number, event| {
            if number - 1 == after {
                hit();
                event.extend_from_within(..);
            }
        }),
        _ => sse::rewrite(chunks, framing, matching, move |_, event| {
            // `[DONE]` and the like are framing, not content.
            let mut data = sse::data(framing, event);
            if data.trim_ascii_start().starts_with(b"{")
                && play::edit(&strike, index, &mut editor, &mut data, false)
            {
                hit();
                *event = sse::with_data(framing, event, &data);
            }
        }),
    }
}

/// Lets `ms` pass, with a heartbeat at the end of each whole period.
fn stall(ms: u64, heartbeat: Option<(Vec<u8>, u64)>) -> Chunks {
    let (frame, every_ms) = heartbeat.unwrap_or((Vec::new(), u64::MAX));
    let beats = (0..ms / every_ms).map(move |_| (every_ms, Ok(frame.clone())));
    timed(stream::iter(beats.chain([(ms % every_ms, Ok(Vec::new()))])))
}

/// Sends each chunk after its wait. An empty one is only a wait.
fn timed(chunks: impl futures::Stream<Item = (u64, Result<Vec<u8>, Failure>)> + 'static) -> Chunks {
    let sent = chunks.filter_map(async |(wait_ms, chunk)| {
        if wait_ms > 0 {
            sleep_ms(wait_ms).await;
        }
        Some(chunk).filter(|chunk| !chunk.as_ref().is_ok_and(Vec::is_empty))
    });
    sent.boxed_local()
}

/// Where to cut a chunk: after every `size` bytes or, with none, after the first byte of each longer character.
fn cuts(chunk: &[u8], size: Option<usize>) -> impl Iterator<Item = usize> {
    (1..chunk.len()).filter(move |offset| size.map_or(chunk[offset - 1] >= 0xc0, |size| offset % size == 0))
}

fn rechunk(chunks: Chunks, size: Option<usize>, gap_ms: u64, mut hit: impl FnMut() + 'static) -> Chunks {
    let mut cuts_left = MAX_CUTS;
    timed(chunks.flat_map(move |chunk| {
        let Ok(bytes) = chunk else { return stream::iter(vec![(0, chunk)]) };
        let ends: Vec<_> = cuts(&bytes, size).take(cuts_left).chain([bytes.len()]).collect();
        cuts_left -= ends.len() - 1;
        if ends.len() > 1 {
            hit();
        }
        let starts = std::iter::once(0).chain(ends.iter().copied());
        let piece = |(start, end): (usize, &usize)| {
            (if start == 0 { 0 } else { gap_ms }, Ok(bytes[start..*end].to_vec()))
        };
        stream::iter(starts.zip(&ends).map(piece).collect::<Vec<_>>())
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_fall_by_size_or_inside_characters() {
        assert_eq!(cuts(b"abcdef", Some(2)).collect::<Vec<_>>(), [2, 4]);
        assert_eq!(cuts("a€é".as_bytes(), None).collect::<Vec<_>>(), [2, 5]);
        assert_eq!(cuts(b"plain", None).count(), 0);
    }
}
