//! Calls a project's API on GitHub or GitLab, and opens pull or merge requests.

use bulwark_common::InputError;
use serde_json::{Value, json};
use url::Url;

use crate::client::{RequestError, ServiceClient, append_path};

const PAGE_SIZE: usize = 100;
const MAX_PAGES: usize = 100;
const CUT_NOTICE: &str = "\n\n*The rest did not fit. The run's folder has the whole report.*\n";

#[derive(Clone, Copy, PartialEq)]
pub enum CodeHost {
    GitHub,
    GitLab,
}

impl CodeHost {
    /// Returns the first argument for GitHub, and the second for GitLab.
    pub fn pick<T>(self, github: T, gitlab: T) -> T {
        if self == Self::GitHub { github } else { gitlab }
    }

    /// Cuts a text at a line end to fit a comment or a description, and adds a notice if it was cut.
    pub fn truncate_to_limit(self, text: &str) -> String {
        let most = self.pick(65_536, 1_000_000);
        if text.chars().count() <= most {
            return text.into();
        }
        let start: String = text.chars().take(most - CUT_NOTICE.len()).collect();
        format!("{}{CUT_NOTICE}", start.rsplit_once('\n').map_or("", |(lines, _)| lines))
    }
}

pub struct HostedProject {
    pub(super) host: CodeHost,
    pub(super) api: Url,
    /// The project's `owner/name`, or its number on GitLab.
    pub(super) name: String,
    pub(super) client: ServiceClient,
}

pub struct PullRequest<'a> {
    pub from: &'a str,
    pub into: &'a str,
    pub title: &'a str,
    pub body: &'a str,
}

impl HostedProject {
    /// Returns the API's URL for `path` within this project.
    pub(super) fn url(&self, path: &str) -> Url {
        let (host, name) = (self.host, &self.name);
        let project = host.pick(format!("/repos/{name}"), format!("/projects/{}", name.replace('/', "%2F")));
        append_path(&self.api, &(project + path))
    }

    pub(super) fn error(&self, what: &str, cause: RequestError) -> InputError {
        let host = self.host;
        let error = InputError::new(format!("cannot {what}: {} {cause}", host.pick("GitHub", "GitLab")));
        let needs = host
            .pick("the permission `pull-requests: write`, which a fork's job never has", "the `api` scope");
        let hint = format!("the token must be valid for {}, with {needs}", self.name);
        if cause.has_status(&[401, 403, 404]) { error.hint(hint) } else { error }
    }

    /// Finds a listing's first wanted item. It pages by number, since a `link` header could leak the token.
    pub(super) fn find_in_listing(
        &self,
        listing: &Url,
        is_wanted: impl Fn(&Value) -> bool,
    ) -> Result<Option<Value>, RequestError> {
        for number in 1..=MAX_PAGES {
            let mut url = listing.clone();
            url.query_pairs_mut()
                .append_pair("per_page", &PAGE_SIZE.to_string())
                .append_pair("page", &number.to_string());
            let Value::Array(items) = self.client.call("GET", &url, None)? else {
                return Err(RequestError::Missing("list"));
            };
            let found = items.iter().find(|item| is_wanted(item));
            if found.is_some() || items.len() < PAGE_SIZE {
                return Ok(found.cloned());
            }
        }
        Err(RequestError::TooMany(MAX_PAGES * PAGE_SIZE))
    }

    /// Posts without making a duplicate. After a conflict or an unclear failure, it looks for the item.
    pub(super) fn create_once(
        &self,
        url: &Url,
        body: &Value,
        find_existing: impl Fn() -> Result<Option<Value>, RequestError>,
    ) -> Result<Value, RequestError> {
        let mut may_exist = false;
        let created = self.client.with_retries(|| {
            if may_exist && let Some(found) = find_existing()? {
                return Ok(found);
            }
            self.client.send_json("POST", url, Some(body)).inspect_err(|error| {
                may_exist = !error.is_rate_limit() && (error.is_retryable() || error.has_status(&[409, 422]));
            })
        });
        match created {
            Err(error) if may_exist => find_existing().ok().flatten().ok_or(error),
            created => created,
        }
    }

    /// Opens a pull or merge request, unless it is open already, and returns its link.
    pub fn open_pull_request(&self, request: PullRequest) -> Result<String, InputError> {
        let (host, PullRequest { from, into, title, body }) = (self.host, request);
        let (url, body) = (self.url(host.pick("/pulls", "/merge_requests")), host.truncate_to_limit(body));
        let head = format!("{}:{from}", self.name.split('/').next().unwrap_or_default());
        let query =
            host.pick([("state", "open"), ("head", &head)], [("state", "opened"), ("source_branch", from)]);
        let mut listing = url.clone();
        listing.query_pairs_mut().extend_pairs(query);
        let is_ours = |open: &Value| {
            host.pick(&open["head"]["ref"], &open["source_branch"]) == from
                && host.pick(&open["base"]["ref"], &open["target_branch"]) == into
        };
        let fields = host.pick(
            json!({"head": from, "base": into, "title": title, "body": body}),
            json!({"source_branch": from, "target_branch": into, "title": title, "description": body}),
        );
        let find_existing = || self.find_in_listing(&listing, is_ours);
        let open = || {
            let opened =
                find_existing()?.map_or_else(|| self.create_once(&url, &fields, find_existing), Ok)?;
            let link = opened[host.pick("html_url", "web_url")].as_str();
            link.map(String::from).ok_or(RequestError::Missing("link"))
        };
        open()
            .map_err(|error| self.error(host.pick("open the pull request", "open the merge request"), error))
    }
}
