//! Recorded calls that answer for a service.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::InputError;
use crate::files::Files;
use crate::http::{Reply, Request, as_form, fields_to_json};
use crate::limits::MAX_CASSETTE_CALLS;
use crate::reply::Written;
use crate::route::strip_base;
use crate::seed::{Digest, Hasher};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "schema")]
    _schema: Option<u32>,
    #[serde(rename = "about")]
    _about: Option<String>,
    calls: Vec<Call>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Call {
    request: Asked,
    response: Written,
    latency_ms: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Asked {
    method: String,
    /// With any query.
    path: String,
    json: Option<Value>,
    form: Option<Value>,
    body: Option<String>,
}

/// One recorded response. Without a latency of its own it takes its endpoint's.
pub struct Take {
    pub reply: Reply,
    pub latency_ms: Option<u64>,
}

pub struct Cassette {
    base_path: String,
    /// By what the request asks for, in the order of the recordings.
    takes: BTreeMap<Digest, Vec<Take>>,
}

impl Cassette {
    /// Reads the `.json` files at or below `path`.
    pub fn load(files: &Files, path: &str, base_path: &str) -> Result<Self, InputError> {
        let mut cassette = Self { base_path: base_path.into(), takes: BTreeMap::new() };
        let mut count = 0;
        for file in files.list(path).iter().filter(|file| file.to_lowercase().ends_with(".json")) {
            let source = files.source(file)?;
            for (number, Call { request, response, latency_ms }) in
                (1..).zip(source.parse_json::<File>()?.calls)
            {
                let refuse = |flaw: &str| InputError::new(format!("{}, call {number}: {flaw}", source.name));
                count += 1;
                if count > MAX_CASSETTE_CALLS {
                    return Err(refuse(&format!(
                        "a service's cassettes hold at most {MAX_CASSETTE_CALLS} calls"
                    )));
                }
                let body = match (request.json.or(request.form.as_ref().map(as_form)), request.body) {
                    (Some(_), Some(_)) => {
                        return Err(refuse("a request has only one of `json`, `form` and `body`"));
                    }
                    (fields, text) => fields
                        .or_else(|| serde_json::from_str(text.as_ref()?).ok())
                        .ok_or(text.unwrap_or_default()),
                };
                let key = cassette.key(
                    &request.method,
                    &request.path,
                    body.map_or_else(|text| text, |fields| fields.to_string()).as_bytes(),
                );
                let reply = response.reply(latency_ms.unwrap_or_default()).map_err(|flaw| refuse(&flaw))?;
                cassette.takes.entry(key).or_default().push(Take { reply, latency_ms });
            }
        }
        if count == 0 {
            return Err(InputError::new(format!(
                "there is no cassette with calls in {}",
                files.display(path)
            )));
        }
        Ok(cassette)
    }

    /// Headers, spacing and the order of fields do not count.
    fn key(&self, method: &str, path: &str, body: &[u8]) -> Digest {
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let (path, query) =
            (strip_base(path, &self.base_path).unwrap_or(path), fields_to_json(query.as_bytes()));
        Hasher::default()
            .bytes(method.to_ascii_uppercase())
            .bytes(path)
            .bytes(query.to_string())
            .bytes(body)
            .digest()
    }

    /// The recordings of this request, and what tells it from other requests.
    pub fn find(&self, request: &Request) -> Option<(Digest, &[Take])> {
        let key = self.key(&request.method, &request.path, &request.normal_body());
        Some((key, self.takes.get(&key)?))
    }
}
