//! The ways in which a trial is scrubbed. They hide secrets only, and leave personal data.

use std::collections::BTreeSet;
use std::sync::Arc;

use bulwark_common::http::{Headers, Request};

use crate::stand_ins::Marks;
use crate::{ScrubScope, Scrubber};

/// Scrubs from `request` the secrets that the agent sent in `earlier` headers, or returns `None` if it can
/// hold none. A recording has stand-ins for those, though nothing in this request marks them as secrets.
pub fn without_earlier_secrets<'a>(
    request: &Request,
    earlier: impl Iterator<Item = &'a Headers>,
) -> Option<Request> {
    let mut scrubber = Scrubber::with_known(Arc::default(), ScrubScope::KnownSecrets, Marks::Hashed);
    let headers: BTreeSet<_> = earlier.flat_map(Headers::fields).collect();
    headers.into_iter().for_each(|(name, value)| scrubber.learn_request_header(name, value));
    if !scrubber.may_find_known_in(&format!("{}{}", request.path, String::from_utf8_lossy(&request.body))) {
        return None;
    }
    Some(Request { headers: request.headers.clone(), ..scrubber.request(request) })
}

impl Scrubber {
    /// A scrubber that numbers its stand-ins, so that different secrets stay different.
    pub fn for_trial() -> Self {
        Self::new(ScrubScope::Secrets, Marks::Counted)
    }

    /// The body without the secrets learnt so far, or `None` if it holds none.
    pub fn known_secrets_in_body(&self, body: &[u8]) -> Option<Vec<u8>> {
        self.may_find_known_in(&String::from_utf8_lossy(body))
            .then(|| self.body_in_scope(ScrubScope::KnownSecrets, &Headers::default(), body))
            .filter(|scrubbed| scrubbed != body)
    }

    pub fn known_secrets_in_json(&self, value: &mut serde_json::Value) {
        self.json_in_scope(ScrubScope::KnownSecrets, value);
    }
}
