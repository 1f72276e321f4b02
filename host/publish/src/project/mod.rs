//! A project on GitHub or GitLab, and its pull or merge requests.

mod comment;
mod find;

use bulwark_common::InputError;
use serde_json::{Value, json};
use url::Url;

pub use self::comment::check_key;
use crate::below;
use crate::http::{Client, Failure};

const PAGE_SIZE: usize = 100;
const MAX_PAGES: usize = 100;
const CUT_NOTICE: &str = "\n\n*The rest did not fit. The run's folder has the whole report.*\n";

#[derive(Clone, Copy, PartialEq)]
enum Host {
    GitHub,
    GitLab,
}

impl Host {
    /// Returns the first argument for GitHub, and the second for GitLab.
    fn pick<T>(self, github: T, gitlab: T) -> T {
        if self == Self::GitHub { github } else { gitlab }
    }

    /// Cuts a text at a line end to fit a comment or a description, and adds a notice if it was cut.
    fn fit(self, text: &str) -> String {
        let most = self.pick(65_536, 1_000_000);
        if text.chars().count() <= most {
            return text.into();
        }
        let start: String = text.chars().take(most - CUT_NOTICE.len()).collect();
        format!("{}{CUT_NOTICE}", start.rsplit_once('\n').map_or("", |(lines, _)| lines))
    }
}

pub struct Project {
    host: Host,
    api: Url,
    /// The project's `owner/name`, or its number on GitLab.
    name: String,
    client: Client,
}

pub struct PullRequest<'a> {
    pub from: &'a str,
    pub into: &'a str,
    pub title: &'a str,
    pub body: &'a str,
}

impl Project {
    /// Returns the API's URL for `path` within this project.
    fn url(&self, path: &str) -> Url {
        let project = self
            .host
            .pick(format!("/repos/{}", self.name), format!("/projects/{}", self.name.replace('/', "%2F")));
        below(&self.api, &(project + path))
    }

    fn error(&self, what: &str, failure: Failure) -> InputError {
        let error = InputError::new(format!(
            "cannot {what}: {} {}",
            self.host.pick("GitHub", "GitLab"),
            failure.says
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
    fn call(&self, method: &str, url: &Url, body: Option<&Value>) -> Result<Value, Failure> {
        self.client.persist(|| self.client.json(method, url, body))
    }

    /// Finds a listing's first wanted item. It pages by number, since a `link` header could leak the token.
    fn search(&self, listing: &Url, is_wanted: impl Fn(&Value) -> bool) -> Result<Option<Value>, Failure> {
        for number in 1..=MAX_PAGES {
            let mut url = listing.clone();
            url.query_pairs_mut()
                .append_pair("per_page", &PAGE_SIZE.to_string())
                .append_pair("page", &number.to_string());
            let Value::Array(items) = self.call("GET", &url, None)? else {
                return Err(Failure::new("answered with no list".into()));
            };
            let found = items.iter().find(|item| is_wanted(item));
            if found.is_some() || items.len() < PAGE_SIZE {
                return Ok(found.cloned());
            }
        }
        Err(Failure::new(format!("lists more than {} of them", MAX_PAGES * PAGE_SIZE)))
    }

    /// Posts without making a duplicate. After a conflict or an unclear failure, `look` checks if it exists.
    fn create(
        &self,
        url: &Url,
        body: &Value,
        look: impl Fn() -> Result<Option<Value>, Failure>,
    ) -> Result<Value, Failure> {
        let mut is_in_doubt = false;
        let created = self.client.persist(|| {
            if is_in_doubt && let Some(found) = look()? {
                return Ok(found);
            }
            self.client.json("POST", url, Some(body)).inspect_err(|failure| {
                is_in_doubt = !failure.is_rate_limit
                    && (failure.may_pass() || matches!(failure.status, Some(409 | 422)));
            })
        });
        match created {
            Err(failure) if is_in_doubt => look().ok().flatten().ok_or(failure),
            created => created,
        }
    }

    /// Opens a pull or merge request, unless it is open already, and returns its link.
    pub fn open(&self, PullRequest { from, into, title, body }: PullRequest) -> Result<String, InputError> {
        let (url, body) = (self.url(self.host.pick("/pulls", "/merge_requests")), self.host.fit(body));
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
        let look = || self.search(&listing, is_ours);
        let opened = look().and_then(|found| found.map_or_else(|| self.create(&url, &fields, look), Ok));
        let link = opened.and_then(|opened| {
            opened[self.host.pick("html_url", "web_url")]
                .as_str()
                .map(String::from)
                .ok_or_else(|| Failure::new("answered with no link".into()))
        });
        link.map_err(|failure| {
            self.error(self.host.pick("open the pull request", "open the merge request"), failure)
        })
    }
}
