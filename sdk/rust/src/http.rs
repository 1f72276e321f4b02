//! The HTTP values that backends and layers share.

use serde_json::Value;

pub use crate::bindings::layer::bulwark::plugin::types::{Effect, Endpoint, Head, Headers, Request, Route};

pub(crate) fn find_header<'a>(headers: &'a Headers, name: &str) -> Option<&'a str> {
    headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
}

/// Removes every value of a header. Returns whether there was one.
pub fn remove_header(headers: &mut Headers, name: &str) -> bool {
    let before = headers.len();
    headers.retain(|(key, _)| !key.eq_ignore_ascii_case(name));
    headers.len() < before
}

/// Whether the headers label the body as a form. Some clients label JSON so too.
pub fn is_form(headers: &Headers) -> bool {
    has_content_type(headers, "application/x-www-form-urlencoded")
}

fn has_content_type(headers: &Headers, wanted: &str) -> bool {
    find_header(headers, "content-type").is_some_and(|kind| kind.to_ascii_lowercase().starts_with(wanted))
}

/// Sets a header, in place of any values it had.
pub fn replace_header(headers: &mut Headers, name: &str, value: String) {
    remove_header(headers, name);
    headers.push((name.to_ascii_lowercase(), value));
}

impl Request {
    /// The first value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        find_header(&self.headers, name)
    }

    /// Sets a header, in place of any values it had.
    pub fn set_header(&mut self, name: &str, value: impl Into<String>) {
        replace_header(&mut self.headers, name, value.into());
    }

    /// The body, if it is JSON.
    pub fn json(&self) -> Option<Value> {
        serde_json::from_slice(&self.body).ok()
    }
}

impl Route {
    /// The value of one of the route's `{parameters}`.
    pub fn param(&self, name: &str) -> Option<&str> {
        self.params.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}

impl Head {
    /// A head with one header, the content type.
    pub fn new(status: u16, content_type: &str) -> Self {
        Self { status, headers: vec![("content-type".into(), content_type.into())] }
    }

    /// The first value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        find_header(&self.headers, name)
    }

    /// Sets a header, in place of any values it had.
    pub fn set_header(&mut self, name: &str, value: impl Into<String>) {
        replace_header(&mut self.headers, name, value.into());
    }

    /// Whether the status is 2xx.
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Whether the body is a stream of server-sent events.
    pub fn is_event_stream(&self) -> bool {
        has_content_type(&self.headers, "text/event-stream")
    }
}
