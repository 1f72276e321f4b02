//! Finds the server-sent events in a stream of chunks, without holding the stream back.

use bulwark_sdk::layer::Failure;
use futures::StreamExt;
use futures::stream::{self, LocalBoxStream};

pub type Chunks = LocalBoxStream<'static, Result<Vec<u8>, Failure>>;

/// Counts events across chunks. An event ends at a blank line; a line ends in LF, CRLF or CR.
#[derive(Default)]
struct EventCounter {
    events: usize,
    in_event: bool,
    in_line: bool,
    after_cr: bool,
}

impl EventCounter {
    /// Reads `chunk` until `wanted` events have ended, and returns the offset of that point.
    fn advance(&mut self, chunk: &[u8], wanted: usize) -> Option<usize> {
        for (offset, &byte) in chunk.iter().enumerate() {
            let ends_crlf = std::mem::replace(&mut self.after_cr, byte == b'\r') && byte == b'\n';
            match byte {
                _ if ends_crlf => {}
                _ if self.events == wanted => return Some(offset),
                b'\r' | b'\n' if self.in_line => self.in_line = false,
                b'\r' | b'\n' => self.events += usize::from(std::mem::take(&mut self.in_event)),
                _ => (self.in_event, self.in_line) = (true, true),
            }
        }
        (self.events == wanted).then_some(chunk.len())
    }
}

/// Passes on the first `after` events, then whatever `then` makes of the rest.
/// `then` is not called if the stream ends sooner.
pub fn splice(chunks: Chunks, after: usize, then: impl FnOnce(Chunks) -> Chunks + 'static) -> Chunks {
    if after == 0 {
        return then(chunks);
    }
    let start = Some((chunks, EventCounter::default(), then));
    let pieces = stream::unfold(start, move |state| async move {
        let (mut chunks, mut counter, then) = state?;
        let mut chunk = chunks.next().await?;
        let rest =
            chunk.as_mut().ok().and_then(|bytes| Some(bytes.split_off(counter.advance(bytes, after)?)));
        let head = stream::iter([chunk]);
        Some(match rest {
            None => (head.boxed_local(), Some((chunks, counter, then))),
            Some(rest) => {
                let rest = stream::iter((!rest.is_empty()).then_some(Ok(rest))).chain(chunks);
                (head.chain(then(rest.boxed_local())).boxed_local(), None)
            }
        })
    });
    pieces.flatten().boxed_local()
}

/// Hands each whole event, with its number from 1, to `edit`. The events that a chunk completes go out
/// as one chunk at its time. An unfinished event at the end goes out as it is.
pub fn rewrite(chunks: Chunks, mut edit: impl FnMut(usize, &mut Vec<u8>) + 'static) -> Chunks {
    let (mut counter, mut event) = (EventCounter::default(), Vec::new());
    let pieces = chunks.map(Some).chain(stream::iter([None])).flat_map(move |chunk| {
        let mut out = Vec::new();
        let failure = match chunk {
            Some(Ok(chunk)) => {
                let mut rest = &chunk[..];
                // The line feed of a CRLF that ended the last event.
                if event.is_empty() && counter.after_cr && rest.starts_with(b"\n") {
                    (counter.after_cr, rest, out) = (false, &rest[1..], vec![b'\n']);
                }
                while let Some(end) = counter.advance(rest, counter.events + 1) {
                    event.extend(&rest[..end]);
                    edit(counter.events, &mut event);
                    out.append(&mut event);
                    rest = &rest[end..];
                }
                event.extend(rest);
                None
            }
            end => {
                out.append(&mut event);
                end
            }
        };
        stream::iter((!out.is_empty()).then_some(Ok(out)).into_iter().chain(failure))
    });
    pieces.boxed_local()
}

fn lines(event: &[u8]) -> impl Iterator<Item = &[u8]> {
    event.split(|byte| matches!(byte, b'\r' | b'\n')).filter(|line| !line.is_empty())
}

/// An event's `data` lines, joined.
pub fn data(event: &[u8]) -> Vec<u8> {
    let values = lines(event).filter_map(|line| line.strip_prefix(b"data:"));
    values.map(|value| value.strip_prefix(b" ").unwrap_or(value)).collect::<Vec<_>>().join(&b'\n')
}

/// The event with one line of `data` in place of its own.
pub fn with_data(event: &[u8], data: &[u8]) -> Vec<u8> {
    let others = lines(event).filter(|line| !line.starts_with(b"data:"));
    others.flat_map(|line| [line, b"\n"]).chain([b"data: ", data, b"\n\n"]).flatten().copied().collect()
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn marked(chunks: Vec<Vec<u8>>, after: usize) -> String {
        let chunks = stream::iter(chunks.into_iter().map(Ok)).boxed_local();
        let spliced =
            splice(chunks, after, |rest| stream::iter([Ok(b"|".to_vec())]).chain(rest).boxed_local());
        let pieces: Vec<_> = spliced.map(Result::unwrap).collect().now_or_never().unwrap();
        String::from_utf8(pieces.concat()).unwrap()
    }

    #[test]
    fn splits_after_the_blank_line_in_every_line_ending() {
        let mark = |text: &str, after| marked(vec![text.into()], after);
        assert_eq!(mark("\ndata: a\ndata: b\n\n\ndata: c\n\n", 1), "\ndata: a\ndata: b\n\n|\ndata: c\n\n");
        assert_eq!(mark("data: a\r\n\r\ndata: b\r\n\r\n", 1), "data: a\r\n\r\n|data: b\r\n\r\n");
        assert_eq!(mark("data: a\r\rdata: b\r\r", 2), "data: a\r\rdata: b\r\r|");
        assert_eq!(mark("data: a\n\n", 0), "|data: a\n\n");
        assert_eq!(mark("data: a\n\n", 2), "data: a\n\n");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn chunking_and_line_endings_do_not_change_the_events(
            texts in prop::collection::vec(prop::collection::vec("[a-zé:]{0,4}", 1..3), 0..5),
            ending in prop::sample::select(vec!["\n", "\r\n", "\r"]),
            tail in "(data: x)?",
            sizes in prop::collection::vec(1usize..9, 1..5),
        ) {
            let event = |lines: &Vec<String>| lines.iter().map(|line| format!("data: {line}{ending}")).collect::<String>() + ending;
            let whole = texts.iter().map(event).collect::<String>() + &tail;
            let (mut rest, mut sizes) = (whole.as_bytes(), sizes.iter().cycle());
            let chunks: Vec<_> = std::iter::from_fn(|| {
                let chunk;
                (chunk, rest) = rest.split_at(rest.len().min(*sizes.next()?));
                (!chunk.is_empty()).then(|| Ok(chunk.to_vec()))
            })
            .collect();
            let (seen, found) = std::sync::mpsc::channel();
            let rewritten = rewrite(stream::iter(chunks).boxed_local(), move |number, event| seen.send((number, data(event))).unwrap());
            let pieces: Vec<_> = rewritten.map(Result::unwrap).collect().now_or_never().unwrap();
            prop_assert_eq!(pieces.concat(), whole.as_bytes());
            let expected: Vec<_> = (1..).zip(texts.iter().map(|lines| lines.join("\n").into_bytes())).collect();
            prop_assert_eq!(found.try_iter().collect::<Vec<_>>(), expected);
        }

        #[test]
        fn chunking_does_not_move_the_split(
            data in prop::collection::vec("[a-zé]{0,6}", 1..6), size in 1usize..20, after in 0usize..6,
        ) {
            let events: Vec<String> = data.iter().map(|data| format!("data: {data}\n\n")).collect();
            let chunks = events.concat().as_bytes().chunks(size).map(<[u8]>::to_vec).collect();
            let expected = match events.split_at_checked(after) {
                Some((before, rest)) => format!("{}|{}", before.concat(), rest.concat()),
                None => events.concat(),
            };
            prop_assert_eq!(marked(chunks, after), expected);
        }
    }
}
