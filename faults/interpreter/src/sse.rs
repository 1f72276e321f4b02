//! Finds the events in a stream of chunks, without holding the stream back. They are server-sent events, lines
//! of JSON, or AWS's frames.

use bulwark_protocols::aws_events::{self, Frame};
use bulwark_protocols::framing::Framing;
use bulwark_protocols::sse;
use bulwark_sdk::layer::Failure;
use futures::StreamExt;
use futures::stream::{self, LocalBoxStream};

use crate::step::matches;

pub type Chunks = LocalBoxStream<'static, Result<Vec<u8>, Failure>>;

/// Finds events across chunks. A server-sent one ends at a blank line; a line ends in LF, CRLF or CR.
struct Splitter {
    framing: Framing,
    /// As much of the current event as has come.
    event: Vec<u8>,
    has_lines: bool,
    in_line: bool,
    after_cr: bool,
}

impl Splitter {
    fn new(framing: Framing) -> Self {
        Self { framing, event: Vec::new(), has_lines: false, in_line: false, after_cr: false }
    }

    /// Whether an event is one that `matching` means. AWS may wrap its data in base64.
    fn matches(&self, event: &[u8], matching: &str) -> bool {
        matches(event, matching)
            || (self.framing == Framing::Aws && matches(&data(self.framing, event), matching))
    }

    /// Reads from `rest` to the end of the next event, and returns that. With `None`, all of `rest` is read.
    fn next(&mut self, rest: &mut &[u8]) -> Option<Vec<u8>> {
        while let Some((&byte, tail)) = rest.split_first() {
            *rest = tail;
            self.event.push(byte);
            match self.framing {
                Framing::Aws if aws_events::frame_size(&self.event) == Some(self.event.len()) => {
                    return Some(std::mem::take(&mut self.event));
                }
                Framing::Lines if byte == b'\n' => return Some(std::mem::take(&mut self.event)),
                Framing::Aws | Framing::Lines => continue,
                _ => {}
            }
            let ends_crlf = std::mem::replace(&mut self.after_cr, byte == b'\r') && byte == b'\n';
            match byte {
                _ if ends_crlf => {}
                b'\r' | b'\n' if self.in_line => self.in_line = false,
                b'\r' | b'\n' if std::mem::take(&mut self.has_lines) => {
                    let line_feed = self.late_line_feed(rest);
                    return Some([&std::mem::take(&mut self.event), line_feed].concat());
                }
                b'\r' | b'\n' => {}
                _ => (self.has_lines, self.in_line) = (true, true),
            }
        }
        None
    }

    /// Takes the second half of a CRLF that has just ended an event, if `rest` starts with one.
    fn late_line_feed<'a>(&mut self, rest: &mut &'a [u8]) -> &'a [u8] {
        let is_due = self.after_cr && !self.has_lines && rest.starts_with(b"\n");
        self.after_cr &= !is_due;
        rest.split_off(..usize::from(is_due)).unwrap_or_default()
    }
}

/// Passes on the stream to the end of the `after`th event that holds `matching`, then whatever `then`
/// makes of the rest. `then` is not called if the stream ends sooner.
pub fn splice(
    chunks: Chunks,
    framing: Framing,
    after: usize,
    matching: String,
    then: impl FnOnce(Chunks) -> Chunks + 'static,
) -> Chunks {
    if after == 0 {
        return then(chunks);
    }
    let (mut splitter, mut counted) = (Splitter::new(framing), 0);
    let find_cut = move |chunk: &[u8]| {
        let mut rest = chunk;
        while counted < after {
            let event = splitter.next(&mut rest)?;
            counted += usize::from(splitter.matches(&event, &matching));
        }
        Some(chunk.len() - rest.len())
    };
    let pieces = stream::unfold(Some((chunks, find_cut, then)), move |state| async move {
        let (mut chunks, mut find_cut, then) = state?;
        let mut chunk = chunks.next().await?;
        let rest = chunk.as_mut().ok().and_then(|bytes| find_cut(bytes).map(|cut| bytes.split_off(cut)));
        let head = stream::iter([chunk]);
        Some(match rest {
            None => (head.boxed_local(), Some((chunks, find_cut, then))),
            Some(rest) => {
                let rest = stream::iter((!rest.is_empty()).then_some(Ok(rest))).chain(chunks);
                (head.chain(then(rest.boxed_local())).boxed_local(), None)
            }
        })
    });
    pieces.flatten().boxed_local()
}

/// Hands each whole event that holds `matching`, with its number among those from 1, to `edit`. The events
/// that a chunk completes go out as one chunk at its time. An unfinished event at the end goes out as it is.
pub fn rewrite(
    chunks: Chunks,
    framing: Framing,
    matching: String,
    mut edit: impl FnMut(usize, &mut Vec<u8>) + 'static,
) -> Chunks {
    let (mut splitter, mut counted) = (Splitter::new(framing), 0);
    let pieces = chunks.map(Some).chain(stream::iter([None])).flat_map(move |chunk| {
        let (out, failure) = match chunk {
            Some(Ok(chunk)) => {
                let mut rest = &chunk[..];
                let mut out = if splitter.event.is_empty() {
                    splitter.late_line_feed(&mut rest).to_vec()
                } else {
                    Vec::new()
                };
                while let Some(mut event) = splitter.next(&mut rest) {
                    if splitter.matches(&event, &matching) {
                        counted += 1;
                        edit(counted, &mut event);
                    }
                    out.append(&mut event);
                }
                (out, None)
            }
            end => (std::mem::take(&mut splitter.event), end),
        };
        stream::iter((!out.is_empty()).then_some(Ok(out)).into_iter().chain(failure))
    });
    pieces.boxed_local()
}

fn lines(event: &[u8]) -> impl Iterator<Item = &[u8]> {
    event.split(|byte| matches!(byte, b'\r' | b'\n')).filter(|line| !line.is_empty())
}

/// Returns an event's data. A server-sent event may have several lines of it.
pub fn data(framing: Framing, mut event: &[u8]) -> Vec<u8> {
    match framing {
        Framing::Aws => Frame::read(&mut event).map(|frame| frame.event().into()).unwrap_or_default(),
        Framing::Lines => event.trim_ascii().into(),
        _ => {
            let values = lines(event).filter_map(sse::data);
            values.map(|value| value.strip_prefix(b" ").unwrap_or(value)).collect::<Vec<_>>().join(&b'\n')
        }
    }
}

/// Returns the event with one line of `data` in place of its own.
pub fn with_data(framing: Framing, mut event: &[u8], data: &[u8]) -> Vec<u8> {
    match framing {
        Framing::Aws => Frame::read(&mut event)
            .map(|frame| frame.with_event(&String::from_utf8_lossy(data)))
            .unwrap_or_default(),
        Framing::Lines => [data, b"\n"].concat(),
        _ => {
            let others = lines(event).filter(|line| sse::data(line).is_none());
            others
                .flat_map(|line| [line, b"\n"])
                .chain([b"data: ", data, b"\n\n"])
                .flatten()
                .copied()
                .collect()
        }
    }
}

/// Puts server-sent events, as a spec writes them, into the stream's own framing. Other text goes in as it is.
pub fn reframe(framing: Framing, text: &str) -> Vec<u8> {
    let Some(events) = sse::decode(text).filter(|_| framing != Framing::Sse) else { return text.into() };
    let encode = |(name, data): (Option<String>, String)| match (framing, name) {
        (Framing::Aws, Some(name)) => aws_events::encode(&name, &data),
        (Framing::Aws, None) => aws_events::encode_wrapped(&data),
        _ => format!("{data}\n").into(),
    };
    events.into_iter().flat_map(encode).collect()
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn marked(chunks: Vec<Vec<u8>>, after: usize) -> String {
        let chunks = stream::iter(chunks.into_iter().map(Ok)).boxed_local();
        let spliced = splice(chunks, Framing::Sse, after, String::new(), |rest| {
            stream::iter([Ok(b"|".to_vec())]).chain(rest).boxed_local()
        });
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
            let rewritten = rewrite(stream::iter(chunks).boxed_local(), Framing::Sse, String::new(), move |number, event| seen.send((number, data(Framing::Sse, event))).unwrap());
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
