//! A project on GitHub or GitLab, and its pull or merge requests.

mod comment;
mod find;

use bulwark_common::InputError;
use serde_json::{Value, json};
use url::Url;

pub use self::comment::check_key;
use crate::append_path;
use crate::client::{RequestError, ServiceClient};

const PAGE_SIZE: usize = 100;
const MAX_PAGES: usize = 100;
const CUT_NOTICE: &str = "\n\n*The rest did not fit. The run's folder has the whole report.*\n";

#[derive(Clone, Copy, PartialEq)]
enum CodeHost {
    GitHub,
    GitLab,
}

impl CodeHost {
    /// Returns the first argument for GitHub, and the second for GitLab.
    fn pick<T>(self, github: T, gitlab: T) -> T {
        if self == Self::GitHub { github } else { gitlab }
    }

    /// Cuts a text at a line end to fit a comment or a description, and adds a notice if it was cut.
    fn truncate_to_limit(self, text: &str) -> String {
        let most = self.pick(65_536, 1_000_000);
        if text.chars().count() <= most {
            return text.into();
        }
        let start: String = text.chars().take(most - CUT_NOTICE.len()).collect();
        format!("{}{CUT_NOTICE}", start.rsplit_once('\n').map_or("", |(lines, _)| lines))
    }
}

pub struct HostedProject {
    host: CodeHost,
    api: Url,
    /// The project's `owner/name`, or its number on GitLab.
    name: String,
    client: ServiceClient,
}

pub struct PullRequest<'a> {
    pub from: &'a str,
    pub into: &'a str,
    pub title: &'a str,
    pub body: &'a str,
}

impl HostedProject {
    /// Returns the API's URL for `path` within this project.
    fn url(&self, path: &str) -> Url {
        let project = self
            .host
            .pick(format!("/repos/{}", self.name), format!("/projects/{}", self.name.replace('/', "%2F")));
        append_path(&self.api, &(project + path))
    }

    fn error(&self, what: &str, failure: RequestError) -> InputError {
        let error = InputError::new(format!(
            "cannot {what}: {} {}",
            self.host.pick("GitHub", "GitLab"),
            failure.message
        ));
        let needs = self
            .host
            .pick("the permission `pull-requests: write`, which a fork's job never has", "the `api` scope");
        match failure.status {
            Some(401 | 403 | 404) if !failure.is_rate_limit => {
                error.hint(format!("the token must be valid for {}, with {needs}", self.name))
            }
            _ => error,
        }
    }

    /// Sends a request, with retries. Use it only for a request that is safe to repeat.
    fn call(&self, method: &str, url: &Url, body: Option<&Value>) -> Result<Value, RequestError> {
        self.client.send_with_retries(|| self.client.send_json(method, url, body))
    }

    /// Finds a listing's first wanted item. It pages by number, since a `link` header could leak the token.
    fn find_in_listing(
        &self,
        listing: &Url,
        is_wanted: impl Fn(&Value) -> bool,
    ) -> Result<Option<Value>, RequestError> {
        for number in 1..=MAX_PAGES {
            let mut url = listing.clone();
            url.query_pairs_mut()
                .append_pair("per_page", &PAGE_SIZE.to_string())
                .append_pair("page", &number.to_string());
            let Value::Array(items) = self.call("GET", &url, None)? else {
                return Err(RequestError::new("answered with no list".into()));
            };
            let found = items.iter().find(|item| is_wanted(item));
            if found.is_some() || items.len() < PAGE_SIZE {
                return Ok(found.cloned());
            }
        }
        Err(RequestError::new(format!("lists more than {} of them", MAX_PAGES * PAGE_SIZE)))
    }

    /// Posts without making a duplicate. After a conflict or an unclear failure, `look` checks if it exists.
    fn create_once(
        &self,
        url: &Url,
        body: &Value,
        find_existing: impl Fn() -> Result<Option<Value>, RequestError>,
    ) -> Result<Value, RequestError> {
        let mut may_exist = false;
        let created = self.client.send_with_retries(|| {
            if may_exist && let Some(found) = find_existing()? {
                return Ok(found);
            }
            self.client.send_json("POST", url, Some(body)).inspect_err(|failure| {
                may_exist = !failure.is_rate_limit
                    && (failure.is_retryable() || matches!(failure.status, Some(409 | 422)));
            })
        });
        match created {
            Err(failure) if may_exist => find_existing().ok().flatten().ok_or(failure),
            created => created,
        }
    }

    /// Opens a pull or merge request, unless it is open already, and returns its link.
    pub fn open_pull_request(
        &self,
        PullRequest { from, into, title, body }: PullRequest,
    ) -> Result<String, InputError> {
        let (url, body) =
            (self.url(self.host.pick("/pulls", "/merge_requests")), self.host.truncate_to_limit(body));
        let head = format!("{}:{from}", self.name.split('/').next().unwrap_or_default());
        let mut listing = url.clone();
        listing.query_pairs_mut().extend_pairs(
            self.host
                .pick([("state", "open"), ("head", &head)], [("state", "opened"), ("source_branch", from)]),
        );
        let is_ours = |open: &Value| {
            self.host.pick(
                [&open["head"]["ref"], &open["base"]["ref"]],
                [&open["source_branch"], &open["target_branch"]],
            ) == [from, into]
        };
        let fields = self.host.pick(
            json!({"head": from, "base": into, "title": title, "body": body}),
            json!({"source_branch": from, "target_branch": into, "title": title, "description": body}),
        );
        let find_existing = || self.find_in_listing(&listing, is_ours);
        let opened = find_existing()
            .and_then(|found| found.map_or_else(|| self.create_once(&url, &fields, find_existing), Ok));
        let link = opened.and_then(|opened| {
            opened[self.host.pick("html_url", "web_url")]
                .as_str()
                .map(String::from)
                .ok_or_else(|| RequestError::new("answered with no link".into()))
        });
        link.map_err(|failure| {
            self.error(self.host.pick("open the pull request", "open the merge request"), failure)
        })
    }
}
