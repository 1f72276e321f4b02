//! The steps that act on a stream of server-sent events, without holding it back.

use bulwark_sdk::layer::Failure;
use futures::stream::{self, LocalBoxStream};
use futures::{Stream, StreamExt};

type Chunks = LocalBoxStream<'static, Result<Vec<u8>, Failure>>;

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
pub fn splice(
    chunks: Chunks,
    after: usize,
    then: impl FnOnce(Chunks) -> Chunks + 'static,
) -> impl Stream<Item = Result<Vec<u8>, Failure>> {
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
