//! The secrets that the whole process knows, and the scrubbers that start from them.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use bulwark_common::http::{Headers, Request};
use parking_lot::RwLock;
use serde_json::Value;

use crate::kinds::ScrubScope;
use crate::known::KnownValues;
use crate::scrubber::Scrubber;
use crate::stand_ins::Marks;

/// The secrets that every scrubber knows: those in Bulwark's environment, and those added since.
static PROCESS_SECRETS: LazyLock<RwLock<Arc<KnownValues>>> = LazyLock::new(|| {
    let mut scrubber = Scrubber::with_known(Arc::default(), ScrubScope::KnownSecrets, Marks::None);
    process_environment().for_each(|(name, value)| scrubber.learn_variable(&name, &value, false));
    RwLock::new(Arc::new(scrubber.learned))
});

/// Returns Bulwark's own environment variables, skipping those that are not Unicode.
pub fn process_environment() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
}

fn update_process_secrets(update: impl FnOnce(&mut Scrubber)) {
    let mut known = PROCESS_SECRETS.write();
    let mut scrubber = Scrubber::with_known(Arc::default(), ScrubScope::KnownSecrets, Marks::None);
    scrubber.learned = KnownValues::clone(&known);
    update(&mut scrubber);
    *known = Arc::new(scrubber.learned);
}

/// Makes the secrets among an agent's variables known to every later scrubber of this process.
pub fn remember_variables<'a>(variables: impl IntoIterator<Item = &'a (String, String)>) {
    update_process_secrets(|scrubber| {
        variables.into_iter().for_each(|(name, value)| scrubber.learn_variable(name, value, true))
    });
}

/// Makes a key known to every later scrubber of this process.
pub fn remember_secret(value: &str) {
    let is_known = PROCESS_SECRETS.read().has(value);
    if !is_known {
        update_process_secrets(|scrubber| scrubber.learn_secret(value));
    }
}

/// Returns `text` with all secrets replaced. Use it on what an agent, a service or a program wrote.
pub fn without_secrets(text: &str) -> String {
    let mut scrubber = Scrubber::new(ScrubScope::Secrets, Marks::None);
    scrubber.learn_text(text);
    scrubber.text(text)
}

/// Replaces all secrets in a JSON document, in place.
pub fn hide_secrets(document: &mut Value) {
    let mut scrubber = Scrubber::new(ScrubScope::Secrets, Marks::None);
    scrubber.learn_text(&document.to_string());
    scrubber.json(document);
}

/// Replaces the secrets that the process knows by value. All that Bulwark prints, saves or sends passes here.
pub fn without_known_secrets(text: &str) -> String {
    let scrubber = Scrubber::new(ScrubScope::KnownSecrets, Marks::None);
    if scrubber.may_find_known_in(text) { scrubber.text(text) } else { text.into() }
}

impl Default for Scrubber {
    /// Creates a scrubber for recordings, which removes personal data as well as secrets.
    fn default() -> Self {
        Self::new(ScrubScope::Everything, Marks::Hashed)
    }
}

impl Scrubber {
    fn new(scope: ScrubScope, marks: Marks) -> Self {
        Self::with_known(PROCESS_SECRETS.read().clone(), scope, marks)
    }

    /// Creates a scrubber that removes only secrets, and gives different secrets different stand-ins.
    pub fn for_secrets() -> Self {
        Self::new(ScrubScope::Secrets, Marks::Counted)
    }

    /// Creates a scrubber that has learned from `request`. Requests that differ only in a key scrub the same.
    pub fn for_request(request: &Request) -> Self {
        let mut scrubber = Self::new(ScrubScope::Everything, Marks::Counted);
        scrubber.learn_request(request);
        scrubber
    }
}

/// Scrubs from `request` the secrets that the agent sent in `earlier` headers, or returns `None` if it can
/// hold none. A recording has stand-ins for those, though nothing in this request marks them as secrets.
pub fn without_earlier_secrets<'a>(
    request: &Request,
    earlier: impl Iterator<Item = &'a Headers>,
) -> Option<Request> {
    let mut scrubber = Scrubber::with_known(Arc::default(), ScrubScope::KnownSecrets, Marks::Hashed);
    let headers: BTreeSet<_> = earlier.flat_map(Headers::fields).collect();
    headers.into_iter().for_each(|(name, value)| scrubber.learn_request_header(name, value));
    let may_hold_one = scrubber.may_find_known_in(&format!("{}{}", request.path, request.text()));
    may_hold_one.then(|| Request { headers: request.headers.clone(), ..scrubber.request(request) })
}
