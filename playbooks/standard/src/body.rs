//! Reads a response's body, unless reading it would change what the agent gets.

use bulwark_protocols::json::{Json, Kind, splice};
use bulwark_sdk::http::Head;
use bulwark_sdk::layer::{Answer, Failure, Response, Setup};
use futures::stream::{self, LocalBoxStream};
use futures::{Stream, StreamExt};

pub type Chunks = LocalBoxStream<'static, Result<Vec<u8>, Failure>>;

pub enum Read {
    Whole(Head, Vec<u8>),
    /// A stream, a body that is too large, or one in an encoding that the host could not undo.
    Unread(Response),
}

impl Read {
    pub fn into_response(self) -> Response {
        match self {
            Self::Whole(head, body) => Response::new(head, body),
            Self::Unread(response) => response,
        }
    }
}

/// The size of the largest body that a fix reads.
#[derive(Clone, Copy)]
pub struct Reader(usize);

pub fn is_stream(head: &Head) -> bool {
    head.header("content-type").is_some_and(bulwark_protocols::is_stream)
}

pub fn is_encoded(head: &Head) -> bool {
    head.header("content-encoding").is_some_and(|coding| !coding.eq_ignore_ascii_case("identity"))
}

/// A body whose first bytes have been read already.
pub fn resume(first: Vec<u8>, rest: Chunks) -> impl Stream<Item = Result<Vec<u8>, Failure>> {
    stream::iter([Ok(first)]).chain(rest)
}

impl Reader {
    pub fn of(setup: &Setup) -> Self {
        Self(setup.max_body_bytes as usize)
    }

    pub fn fits(self, body: &[u8]) -> bool {
        body.len() <= self.0
    }

    pub async fn read(self, response: Response) -> Result<Read, Failure> {
        if is_stream(&response.head) || is_encoded(&response.head) {
            return Ok(Read::Unread(response));
        }
        if response.body.is_whole() {
            return response.read().await.map(|(head, body)| Read::Whole(head, body));
        }
        self.collect(response.head, response.body.into_chunks(), |_| {}).await
    }

    /// Reads chunks of any content type, and shows `watch` the body so far after each.
    pub async fn collect(
        self,
        head: Head,
        mut chunks: Chunks,
        mut watch: impl FnMut(&[u8]),
    ) -> Result<Read, Failure> {
        let mut body = Vec::new();
        while let Some(chunk) = chunks.next().await {
            body.extend(chunk?);
            if !self.fits(&body) {
                return Ok(Read::Unread(Response::streamed(head, resume(body, chunks))));
            }
            watch(&body);
        }
        Ok(Read::Whole(head, body))
    }

    /// The response with the body that `edit` makes of it, or as it came if that gives `None`.
    pub async fn edit(self, response: Response, edit: impl FnOnce(&[u8]) -> Option<Vec<u8>>) -> Answer {
        Ok(match self.read(response).await? {
            Read::Whole(head, body) => Response::new(head, edit(&body).unwrap_or(body)),
            Read::Unread(response) => response,
        })
    }
}

/// `source`, which `json` was read from, with each string that `edit` changes. `None` if it changes none.
pub fn edit_strings(source: &[u8], json: Json, edit: impl Fn(Json) -> Option<String>) -> Option<Vec<u8>> {
    let strings = json.scalars().map(|(_, value)| value).filter(|value| value.kind() == Kind::String);
    let edits: Vec<_> = strings
        .filter_map(|string| Some((string.span(source), serde_json::Value::from(edit(string)?).to_string())))
        .collect();
    (!edits.is_empty()).then(|| splice(source, edits))
}
