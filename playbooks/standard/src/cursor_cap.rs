use std::cell::RefCell;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use bulwark_sdk::http::Request;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Response, Setup, next};
use bulwark_sdk::{ConfigError, pointer};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// A JSON Pointer to the next page's cursor in a response. The fix ends a listing by setting it to null.
    cursor: String,
    /// A JSON Pointer to the page's list, which is emptied if the listing has had that page before.
    items: Option<String>,
    /// A JSON Pointer to a flag that says that more pages follow, which is then set to false.
    more: Option<String>,
    /// The most pages of one listing.
    max_pages: Option<NonZeroUsize>,
}

struct Page {
    cursor: Value,
    items: Option<Value>,
}

pub struct CursorCap {
    config: Config,
    /// The listings in progress, by endpoint.
    listings: RefCell<BTreeMap<String, Vec<Vec<Page>>>>,
}

/// Whether a request passes this cursor, in its body or its query.
fn passes(request: &Request, cursor: &Value) -> bool {
    fn holds(value: &Value, cursor: &Value) -> bool {
        value == cursor || pointer::children(value, "").iter().any(|(_, child)| holds(child, cursor))
    }
    let text = cursor.as_str().map_or_else(|| cursor.to_string(), String::from);
    let query = request.path.split_once('?').map_or("", |(_, query)| query);
    let in_fields = |encoded: &[u8]| form_urlencoded::parse(encoded).any(|(_, value)| value == text);
    // A cursor may be the whole URL of the next page.
    in_fields(query.as_bytes())
        || (!query.is_empty() && text.ends_with(query))
        || request.json().map_or_else(|| in_fields(&request.body), |json| holds(&json, cursor))
}

impl CursorCap {
    /// Ends the listing in `body` if it must end, and says why.
    fn cap(&self, exchange: &Exchange, body: &mut Value) -> Option<String> {
        let cursor =
            body.pointer(&self.config.cursor).filter(|cursor| !cursor.is_null() && *cursor != "")?.clone();
        let items = self.config.items.as_ref().and_then(|items| body.pointer(items)).cloned();
        let mut listings = self.listings.borrow_mut();
        let listings = listings.entry(exchange.route.endpoint.clone()).or_default();
        let goes_on =
            |pages: &Vec<Page>| pages.last().is_some_and(|page| passes(&exchange.request, &page.cursor));
        let mut pages =
            listings.iter().rposition(goes_on).map(|index| listings.remove(index)).unwrap_or_default();
        let why = if pages.iter().any(|page| page.cursor == cursor) {
            "the cursor came round again".into()
        } else if let Some(max) = self.config.max_pages.filter(|max| pages.len() + 1 >= max.get()) {
            format!("it has had {max} pages")
        } else {
            pages.push(Page { cursor, items });
            listings.push(pages);
            return None;
        };
        let repeated = self.config.items.as_ref().filter(|_| pages.iter().any(|page| page.items == items));
        let endings = [
            (Some(&self.config.cursor), Value::Null),
            (self.config.more.as_ref(), false.into()),
            (repeated, Value::Array(Vec::new())),
        ];
        for (path, value) in endings {
            if let Some(field) = path.and_then(|path| body.pointer_mut(path)) {
                *field = value;
            }
        }
        Some(why)
    }
}

impl Layer for CursorCap {
    const ABOUT: About = About::fix("cursor-cap", "Ends a listing whose cursor repeats, or that has too many pages.").advice(
        "In the loop that pages, keep the cursors that you have seen. Stop when one repeats, or at a fixed number \
         of pages. A budget on the model's steps cannot see this loop, since it runs inside one tool call.",
    );
    type Config = Config;

    fn new(config: Config, _: &Setup) -> Result<Self, ConfigError> {
        for (path, place) in [
            (Some(&config.cursor), "/cursor"),
            (config.items.as_ref(), "/items"),
            (config.more.as_ref(), "/more"),
        ] {
            path.map(|path| pointer::check(path, place)).transpose()?;
        }
        Ok(Self { config, listings: RefCell::default() })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let response = next(&exchange.request).await?;
        if !response.head.is_success() || response.head.is_event_stream() {
            return Ok(response);
        }
        let (head, mut body) = response.read().await?;
        let mut json = serde_json::from_slice(&body).unwrap_or_default();
        if let Some(why) = self.cap(exchange, &mut json) {
            exchange.acted(&format!("ended the listing: {why}"));
            body = json.to_string().into_bytes();
        }
        Ok(Response::new(head, body))
    }
}
