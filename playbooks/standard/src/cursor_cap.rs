use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::num::NonZeroUsize;

use bulwark_protocols::json::{Json, Kind, splice};
use bulwark_sdk::http::Request;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Setup, next};
use bulwark_sdk::{ConfigError, pointer};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::body::Reader;
use crate::intent::hash;

/// The listings that are remembered at once. An agent often reads one page of a listing and leaves it.
const MAX_LISTINGS: usize = 1_000;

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

#[derive(Default)]
struct Listing {
    endpoint: String,
    /// The cursor of its last page.
    cursor: String,
    length: usize,
    /// The hash of each page's cursor with its items.
    pages: BTreeSet<[u8; 32]>,
}

pub struct CursorCap {
    config: Config,
    reader: Reader,
    /// The listings in progress, the latest last.
    listings: RefCell<VecDeque<Listing>>,
}

/// The values in a request's query and body, any of which may be a cursor.
fn arguments(request: &Request, query: &str) -> BTreeSet<String> {
    let of_form = |form: &[u8]| form_urlencoded::parse(form).map(|(_, value)| value.into()).collect();
    let mut values: BTreeSet<String> = match Json::parse(&request.body) {
        Some(json) => {
            let fields = json.fields().into_values().chain(json.scalars().map(|(_, value)| value));
            fields.map(spelling).collect()
        }
        None => of_form(&request.body),
    };
    values.append(&mut of_form(query.as_bytes()));
    values
}

/// A cursor as a request passes it on. One that is an object may come back with other spacing.
fn spelling(cursor: Json) -> String {
    match cursor.kind() {
        Kind::Array | Kind::Object => cursor.scalars().map(|(_, value)| value.plain() + "\n").collect(),
        _ => cursor.plain(),
    }
}

impl CursorCap {
    /// Takes out the listing that this request goes on with, or begins one.
    fn listing(&self, exchange: &Exchange) -> Listing {
        let query = exchange.request.path.split_once('?').map_or("", |(_, query)| query);
        let (passed, mut listings) = (arguments(&exchange.request, query), self.listings.borrow_mut());
        // A cursor may be the whole URL of the next page.
        let goes_on = |listing: &Listing| {
            listing.endpoint == exchange.route.endpoint
                && (passed.contains(&listing.cursor)
                    || (!query.is_empty() && listing.cursor.ends_with(query)))
        };
        let known = listings.iter().rposition(goes_on).and_then(|index| listings.remove(index));
        known.unwrap_or_else(|| Listing { endpoint: exchange.route.endpoint.clone(), ..Listing::default() })
    }

    /// The page as the last of its listing, if the listing must end here.
    fn cap(&self, exchange: &Exchange, body: &[u8]) -> Option<Vec<u8>> {
        let (page, mut listing) = (Json::parse(body)?, self.listing(exchange));
        let at = |pointer: &Option<String>| page.pointer(pointer.as_ref()?);
        let cursor =
            page.pointer(&self.config.cursor).filter(|cursor| !["null", "\"\""].contains(&cursor.text()))?;
        let items = at(&self.config.items).map_or_else(|| page.outermost_lists(), |items| vec![items]);
        let content: Vec<_> = items.iter().chain([&cursor]).map(|part| part.text().as_bytes()).collect();
        // A scroll keeps one cursor and gives new items. A feed with no news gives no items, again and again.
        let is_empty = items.iter().all(|list| list.children().is_empty());
        let is_repeat = !is_empty && !listing.pages.insert(hash(&content));
        listing.length +=
            usize::from(!is_empty || at(&self.config.more).is_some_and(|more| more.text() == "true"));
        let why = if is_repeat {
            "the same page came again".into()
        } else if let Some(max) = self.config.max_pages.filter(|max| listing.length >= max.get()) {
            format!("it has had {max} pages")
        } else {
            let mut listings = self.listings.borrow_mut();
            if listings.len() == MAX_LISTINGS {
                listings.pop_front();
            }
            listings.push_back(Listing { cursor: spelling(cursor), ..listing });
            return None;
        };
        exchange.acted(&format!("ended the listing: {why}"));
        let repeated = at(&self.config.items).filter(|_| is_repeat);
        let endings = [(Some(cursor), "null"), (at(&self.config.more), "false"), (repeated, "[]")];
        let edits = endings.into_iter().filter_map(|(field, text)| Some((field?.span(body), text.into())));
        Some(splice(body, edits.collect()))
    }
}

impl Layer for CursorCap {
    const ABOUT: About = About::fix("cursor-cap", "Ends a listing that gives the same page again, or that has too many pages.").advice(
        "In the loop that pages, keep the pages that you have seen. Stop when one comes again with the same cursor, \
         or at a fixed number of pages. A budget on the model's steps cannot see this loop, since it runs inside one tool call.",
    );
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self, ConfigError> {
        for (path, place) in [
            (Some(&config.cursor), "/cursor"),
            (config.items.as_ref(), "/items"),
            (config.more.as_ref(), "/more"),
        ] {
            path.map(|path| pointer::check(path, place)).transpose()?;
        }
        Ok(Self { config, reader: Reader::of(setup), listings: RefCell::default() })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let response = next(&exchange.request).await?;
        if !response.head.is_success() {
            return Ok(response);
        }
        self.reader.edit(response, |body| self.cap(exchange, body)).await
    }
}
