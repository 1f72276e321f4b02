//! Cassettes: the recorded calls that stand in for a service, and how a request finds its recording.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::http::{Reply, Request};
use bulwark_common::limits::MAX_CASSETTE_CALLS;
use bulwark_common::seed::{Digest, Hasher};
use bulwark_common::text::clip;
use bulwark_redact::Scrubber;

use crate::matching::Matcher;
use crate::tape::{Take, Tape};

const CONTEXT_BYTES: usize = 30;
const EXCERPT_CHARS: usize = 110;

#[derive(Clone)]
struct Recording {
    /// The file and call number, for messages.
    place: String,
    request: Request,
    take: Take,
    /// The stand-ins for secrets in the request, found when they are first needed.
    stand_ins: OnceLock<BTreeSet<String>>,
}

/// Maps the digest of a request's canonical text to the indexes of its recordings, in order.
type Index = BTreeMap<Digest, Vec<usize>>;

#[derive(Clone)]
pub struct Cassette {
    matcher: Arc<Matcher>,
    recordings: Vec<Recording>,
    exact: Index,
    /// The index for loose matching, with each recording's loose text. It is built on first use.
    loose: OnceLock<(Index, Vec<String>)>,
}

fn index(spellings: impl Iterator<Item = impl AsRef<[u8]>>) -> Index {
    let mut index = Index::new();
    spellings
        .enumerate()
        .for_each(|(number, spelling)| index.entry(Digest::of(spelling)).or_default().push(number));
    index
}

fn shared_bytes(a: impl Iterator<Item = u8>, b: impl Iterator<Item = u8>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}

impl Cassette {
    /// Reads the `.json` and `.json.gz` files at or below `path`.
    pub fn load(files: &Files, path: &str, matcher: Arc<Matcher>) -> Result<Self, InputError> {
        let mut recordings = Vec::new();
        let is_json = |file: &&String| file.to_lowercase().trim_end_matches(".gz").ends_with(".json");
        for file in files.list(path).iter().filter(is_json) {
            for (number, call) in (1..).zip(Tape::read(files, file)?.calls) {
                let refuse =
                    |flaw| InputError::new(format!("{}, call {number}: {flaw}", files.display(file)));
                if recordings.len() == MAX_CASSETTE_CALLS {
                    return Err(refuse(format!(
                        "a service's cassettes hold at most {MAX_CASSETTE_CALLS} calls"
                    )));
                }
                let (request, take) = (call.request().map_err(refuse)?, call.take().map_err(refuse)?);
                let place = format!("{file}, call {number}");
                recordings.push(Recording { place, request, take, stand_ins: OnceLock::new() });
            }
        }
        if recordings.is_empty() {
            return Err(InputError::new(format!(
                "there is no cassette with calls in {}",
                files.display(path)
            )));
        }
        let exact = index(recordings.iter().map(|recording| matcher.exact(&recording.request)));
        Ok(Self { matcher, recordings, exact, loose: OnceLock::new() })
    }

    /// Adds those of `other`'s recordings whose requests have no answer here. Returns whether it added any.
    pub fn fall_back_on(&mut self, other: &Self) -> bool {
        let missing: Vec<_> =
            other.recordings.iter().filter(|theirs| self.find(&theirs.request).is_none()).cloned().collect();
        let has_grown = !missing.is_empty();
        self.recordings.extend(missing);
        self.exact = index(self.recordings.iter().map(|recording| self.matcher.exact(&recording.request)));
        self.loose = OnceLock::new();
        has_grown
    }

    fn loose(&self) -> &(Index, Vec<String>) {
        self.loose.get_or_init(|| {
            let spellings: Vec<_> =
                self.recordings.iter().map(|known| self.matcher.loose(&known.request)).collect();
            (index(spellings.iter()), spellings)
        })
    }

    /// Returns the indexes of the recordings that match the request exactly or, failing that, loosely.
    pub fn find(&self, request: &Request) -> Option<Vec<usize>> {
        let spelled = self.matcher.exact(request);
        if let Some(same) = self.exact.get(&Digest::of(&spelled)) {
            return Some(same.clone());
        }
        let alike = self.loose().0.get(&Digest::of(self.matcher.loose(request)))?;
        Some(if alike.len() > 1 { self.closest(request, &spelled, alike) } else { alike.clone() })
    }

    /// Narrows loose matches to those that share the most scrubbed values with the request.
    fn closest(&self, request: &Request, spelled: &str, alike: &[usize]) -> Vec<usize> {
        let mut scrubber = Scrubber::default();
        scrubber.learn_request(request);
        let mut own = bulwark_redact::marked_stand_ins_in(&self.matcher.exact(&scrubber.request(request)));
        own.extend(bulwark_redact::stand_ins_in(spelled));
        let shared = |number: &usize| {
            let Recording { request, stand_ins, .. } = &self.recordings[*number];
            stand_ins
                .get_or_init(|| bulwark_redact::stand_ins_in(&self.matcher.exact(request)))
                .intersection(&own)
                .count()
        };
        let most = alike.iter().map(shared).max();
        alike.iter().copied().filter(|number| Some(shared(number)) == most).collect()
    }

    /// Hashes every recorded request and response.
    pub fn digest(&self) -> Digest {
        let mut hasher = Hasher::default();
        for Recording { request, take, .. } in &self.recordings {
            let Reply { delay_ms, head, chunks, .. } = take.reply_to(request, 0);
            hasher.bytes(self.matcher.exact(request)).number(delay_ms).number(head.status.into());
            crate::trace::hash_headers(&mut hasher, &head.headers);
            chunks.iter().for_each(|(delay_ms, bytes)| _ = hasher.number(*delay_ms).bytes(bytes));
        }
        hasher.digest()
    }

    pub fn take(&self, number: usize) -> &Take {
        &self.recordings[number].take
    }

    pub fn takes(&self) -> impl Iterator<Item = &Take> {
        self.recordings.iter().map(|recording| &recording.take)
    }

    /// Names the recording that is most like a request, and shows where the two differ.
    pub fn nearest(&self, request: &Request) -> String {
        let (asked, spellings) = (self.matcher.loose(request), &self.loose().1);
        let shared_start = |known: &str| shared_bytes(asked.bytes(), known.bytes());
        let likeness =
            |known: &str| (shared_start(known), shared_bytes(asked.bytes().rev(), known.bytes().rev()));
        let candidates = spellings.iter().zip(&self.recordings).rev();
        let (known, recording) =
            candidates.max_by_key(|(known, _)| likeness(known)).expect("a cassette has calls");
        let from = asked.floor_char_boundary(shared_start(known).saturating_sub(CONTEXT_BYTES));
        let excerpt = |text: &str| {
            format!("{}{}", if from > 0 { "…" } else { "" }, clip(text[from..].trim_end(), EXCERPT_CHARS))
        };
        format!(
            "the nearest recording is {}, with `{}` where this has `{}`",
            recording.place,
            excerpt(known),
            excerpt(&asked)
        )
    }
}
