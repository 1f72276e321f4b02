//! Cassettes: the recorded calls that stand in for a service, and how a request finds its recording.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::http::{Reply, Request};
use bulwark_common::limits::MAX_CASSETTE_CALLS;
use bulwark_common::seed::{Digest, Hasher};
use bulwark_common::text::clip;
use bulwark_redact::{Scrubber, marked_stand_ins_in, stand_ins_in};
use itertools::Itertools;

use crate::cassette_file::{CassetteFile, RecordedReply};
use crate::matching::RequestMatcher;

const CONTEXT_BYTES: usize = 30;
const EXCERPT_CHARS: usize = 110;

#[derive(Clone)]
struct RecordedCall {
    file: String,
    /// Its number in that file, from 1.
    number: usize,
    request: Request,
    response: RecordedReply,
    /// The stand-ins for secrets in the request, found when they are first needed.
    stand_ins: OnceLock<BTreeSet<String>>,
}

/// A recorded call, and the file that holds it.
#[derive(Clone, Copy)]
pub struct Recording<'a> {
    pub file: &'a str,
    pub request: &'a Request,
    pub response: &'a RecordedReply,
}

/// Maps the digest of a request's canonical text to the indexes of its recordings, in order.
type RequestIndex = BTreeMap<Digest, Vec<usize>>;

#[derive(Clone)]
pub struct Cassette {
    matcher: Arc<RequestMatcher>,
    recordings: Vec<RecordedCall>,
    exact: RequestIndex,
    /// The index for loose matching, with each recording's loose text. It is built on first use.
    loose: OnceLock<(RequestIndex, Vec<String>)>,
}

fn index(texts: impl Iterator<Item = impl AsRef<[u8]>>) -> RequestIndex {
    let mut index = RequestIndex::new();
    texts.enumerate().for_each(|(number, key)| index.entry(Digest::of(key)).or_default().push(number));
    index
}

fn shared_bytes(a: impl Iterator<Item = u8>, b: impl Iterator<Item = u8>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}

impl Cassette {
    /// Reads the `.json` and `.json.gz` files at or below `path`.
    pub fn load(files: &Files, path: &str, matcher: Arc<RequestMatcher>) -> Result<Self, InputError> {
        let mut recordings = Vec::new();
        let is_json = |file: &&String| file.to_lowercase().trim_end_matches(".gz").ends_with(".json");
        for file in files.list(path).iter().filter(is_json) {
            for (number, call) in (1..).zip(CassetteFile::read(files, file)?.calls) {
                let refuse =
                    |flaw| InputError::new(format!("{}, call {number}: {flaw}", files.display(file)));
                if recordings.len() == MAX_CASSETTE_CALLS {
                    let limit = format!("a service's cassettes hold at most {MAX_CASSETTE_CALLS} calls");
                    return Err(refuse(InputError::new(limit)));
                }
                recordings.push(RecordedCall {
                    file: file.clone(),
                    number,
                    request: call.request().map_err(refuse)?,
                    response: call.recorded_reply().map_err(refuse)?,
                    stand_ins: OnceLock::new(),
                });
            }
        }
        if recordings.is_empty() {
            let place = files.display(path);
            return Err(InputError::new(format!("there is no cassette with calls in {place}"))
                .hint("correct the service's `cassettes`, or run `bulwark record` to record its calls"));
        }
        let exact = index(recordings.iter().map(|known| matcher.exact_key(&known.request)));
        Ok(Self { matcher, recordings, exact, loose: OnceLock::new() })
    }

    /// Adds those of `other`'s recordings whose requests have no answer here. Returns whether it added any.
    pub fn add_missing_from(&mut self, other: &Self) -> bool {
        let missing: Vec<_> =
            other.recordings.iter().filter(|theirs| self.find(&theirs.request).is_none()).cloned().collect();
        let has_grown = !missing.is_empty();
        self.recordings.extend(missing);
        self.exact = index(self.recordings.iter().map(|known| self.matcher.exact_key(&known.request)));
        self.loose = OnceLock::new();
        has_grown
    }

    fn loose(&self) -> &(RequestIndex, Vec<String>) {
        self.loose.get_or_init(|| {
            let texts: Vec<_> =
                self.recordings.iter().map(|known| self.matcher.loose_key(&known.request)).collect();
            (index(texts.iter()), texts)
        })
    }

    /// Returns the indexes of the recordings that match the request exactly or, failing that, loosely.
    pub fn find(&self, request: &Request) -> Option<Vec<usize>> {
        let canonical = self.matcher.exact_key(request);
        if let Some(same) = self.exact.get(&Digest::of(&canonical)) {
            return Some(same.clone());
        }
        let alike = self.loose().0.get(&Digest::of(self.matcher.loose_key(request)))?;
        if alike.len() == 1 {
            return Some(alike.clone());
        }
        // Of several loose matches, the best share the most scrubbed values with the request.
        let mut scrubber = Scrubber::default();
        scrubber.learn_request(request);
        let mut own = marked_stand_ins_in(&self.matcher.exact_key(&scrubber.request(request)));
        own.extend(stand_ins_in(&canonical));
        Some(alike.iter().copied().max_set_by_key(|number| {
            let RecordedCall { request, stand_ins, .. } = &self.recordings[*number];
            let theirs = stand_ins.get_or_init(|| stand_ins_in(&self.matcher.exact_key(request)));
            theirs.intersection(&own).count()
        }))
    }

    /// Hashes every recorded request and response.
    pub fn digest(&self) -> Digest {
        let mut hasher = Hasher::default();
        for RecordedCall { request, response, .. } in &self.recordings {
            let Reply { delay_ms, head, chunks, .. } = response.reply_to(request, 0);
            hasher.bytes(self.matcher.exact_key(request)).number(delay_ms).number(head.status.into());
            head.headers.hash_into(&mut hasher);
            chunks.iter().for_each(|(delay_ms, bytes)| _ = hasher.number(*delay_ms).bytes(bytes));
        }
        hasher.digest()
    }

    pub fn response(&self, number: usize) -> &RecordedReply {
        &self.recordings[number].response
    }

    pub fn recordings(&self) -> impl Iterator<Item = Recording<'_>> {
        self.recordings.iter().map(|RecordedCall { file, request, response, .. }| Recording {
            file,
            request,
            response,
        })
    }

    /// Names the recording that is most like a request, and shows where the two differ.
    pub fn describe_nearest(&self, request: &Request) -> String {
        let (asked, texts) = (self.matcher.loose_key(request), &self.loose().1);
        let shared_start = |known: &str| shared_bytes(asked.bytes(), known.bytes());
        let likeness =
            |known: &str| (shared_start(known), shared_bytes(asked.bytes().rev(), known.bytes().rev()));
        let candidates = texts.iter().zip(&self.recordings).rev();
        let (known, recording) =
            candidates.max_by_key(|(known, _)| likeness(known)).expect("a cassette has calls");
        let from = asked.floor_char_boundary(shared_start(known).saturating_sub(CONTEXT_BYTES));
        let excerpt = |text: &str| {
            format!("{}{}", if from > 0 { "…" } else { "" }, clip(text[from..].trim_end(), EXCERPT_CHARS))
        };
        let (RecordedCall { file, number, .. }, theirs, ours) = (recording, excerpt(known), excerpt(&asked));
        format!("the nearest recording is {file}, call {number}, with `{theirs}` where this has `{ours}`")
    }
}
