//! Finds the project and the pull request that a job is for, from CI's variables or else the git remote.

use bulwark_common::InputError;
use serde_json::Value;
use url::Url;

use super::hosted::{CodeHost, HostedProject};
use crate::client::{ServiceClient, bearer};
use crate::env;

/// Splits `https://host/path.git` or `git@host:path.git` into its host and its path.
fn parse_remote(remote: &str) -> Option<(String, String)> {
    let as_ssh = || remote.split_once(':').map(|(host, path)| format!("ssh://{host}/{path}"));
    let url = if remote.contains("://") { Url::parse(remote) } else { Url::parse(&as_ssh()?) }.ok()?;
    Some((url.host_str()?.to_lowercase(), url.path().trim_matches('/').trim_end_matches(".git").into()))
}

impl CodeHost {
    fn api_variable(self) -> &'static str {
        self.pick("GITHUB_API_URL", "CI_API_V4_URL")
    }

    fn project_from_env(self) -> Option<String> {
        let names = self.pick(&["GITHUB_REPOSITORY"][..], &["CI_MERGE_REQUEST_PROJECT_ID", "CI_PROJECT_ID"]);
        names.iter().find_map(|name| env::var(name))
    }

    pub(super) fn current_pull_request(self) -> Result<u64, InputError> {
        let in_event = || {
            let event = std::fs::read(env::var("GITHUB_EVENT_PATH")?).ok()?;
            let event: Value = serde_json::from_slice(&event).ok()?;
            let issue = Some(&event["issue"]).filter(|issue| issue["pull_request"].is_object());
            issue.unwrap_or(&event["pull_request"])["number"].as_u64()
        };
        let in_variable = || env::var("CI_MERGE_REQUEST_IID")?.parse().ok();
        let number = if self == Self::GitHub { in_event() } else { in_variable() };
        let error = InputError::new("this job does not belong to a pull or merge request");
        number.ok_or(error.hint("name one with `--pull-request N`"))
    }
}

impl HostedProject {
    /// Finds the project and its token. The token goes only to the public API, or one that a variable names.
    pub fn find(remote_url: Option<&str>) -> Result<Self, InputError> {
        const HOSTS: [CodeHost; 2] = [CodeHost::GitHub, CodeHost::GitLab];
        let by_remote = || {
            let (domain, path) = parse_remote(remote_url?)?;
            let public = HOSTS.into_iter().find(|host| domain == host.pick("github.com", "gitlab.com"));
            let own = HOSTS.into_iter().find(|host| env::var(host.api_variable()).is_some());
            Some((public.or(own)?, path))
        };
        let by_variable = HOSTS.into_iter().find_map(|host| Some((host, host.project_from_env()?)));
        let Some((host, name)) = by_variable.or_else(by_remote) else {
            let hint = "set GITHUB_REPOSITORY or CI_PROJECT_ID, and for a server of your own GITHUB_API_URL or CI_API_V4_URL";
            return Err(InputError::new("cannot tell which project on GitHub or GitLab this is").hint(hint));
        };
        let tokens = host.pick(&["GITHUB_TOKEN", "GH_TOKEN"][..], &["GITLAB_TOKEN"]);
        let Some(token) = tokens.iter().find_map(|name| env::var(name)) else {
            return Err(InputError::new(format!("there is no token for {name} in {}", tokens.join(" or ")))
                .hint("export one that may write to pull or merge requests; in CI, pass it to this step"));
        };
        let public = host.pick("https://api.github.com", "https://gitlab.com/api/v4");
        let api = env::url_or(host.api_variable(), public)?;
        Ok(Self { host, api, name, client: ServiceClient::new(vec![bearer(token)], &[]) })
    }
}
