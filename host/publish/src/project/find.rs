//! Finds the project and the pull request that a job is for, from CI's variables or else the git remote.

use bulwark_common::InputError;
use serde_json::Value;
use url::Url;

use super::{CodeHost, HostedProject};
use crate::client::ServiceClient;
use crate::{env_var, url_from_env};

/// Splits `https://host/path.git` or `git@host:path.git` into its host and its path.
fn parse_remote(remote: &str) -> Option<(String, String)> {
    let url = match remote.contains("://") {
        true => Url::parse(remote),
        false => {
            Url::parse(&format!("ssh://{}", remote.contains(':').then(|| remote.replacen(':', "/", 1))?))
        }
    };
    let url = url.ok()?;
    Some((url.host_str()?.to_lowercase(), url.path().trim_matches('/').trim_end_matches(".git").into()))
}

impl CodeHost {
    fn api_variable(self) -> &'static str {
        self.pick("GITHUB_API_URL", "CI_API_V4_URL")
    }

    fn project_from_env(self) -> Option<String> {
        self.pick(&["GITHUB_REPOSITORY"][..], &["CI_MERGE_REQUEST_PROJECT_ID", "CI_PROJECT_ID"])
            .iter()
            .find_map(|name| env_var(name))
    }

    pub(super) fn current_pull_request(self) -> Result<u64, InputError> {
        let in_event = || {
            let event: Value =
                serde_json::from_slice(&std::fs::read(env_var("GITHUB_EVENT_PATH")?).ok()?).ok()?;
            let issue = Some(&event["issue"]).filter(|issue| issue["pull_request"].is_object());
            issue.unwrap_or(&event["pull_request"])["number"].as_u64()
        };
        let number = if self == Self::GitHub {
            in_event()
        } else {
            env_var("CI_MERGE_REQUEST_IID").and_then(|iid| iid.parse().ok())
        };
        number.ok_or_else(|| {
            InputError::new("this job is for no pull or merge request")
                .hint("name one with `--pull-request N`")
        })
    }
}

impl HostedProject {
    /// Finds the project and its token. The token goes only to the public API, or one that a variable names.
    pub fn find(remote_url: Option<&str>) -> Result<Self, InputError> {
        const HOSTS: [CodeHost; 2] = [CodeHost::GitHub, CodeHost::GitLab];
        let by_remote = || {
            let (domain, path) = parse_remote(remote_url?)?;
            let public = HOSTS.into_iter().find(|host| domain == host.pick("github.com", "gitlab.com"));
            Some((
                public.or_else(|| HOSTS.into_iter().find(|host| env_var(host.api_variable()).is_some()))?,
                path,
            ))
        };
        let (host, name) = HOSTS.into_iter().find_map(|host| Some((host, host.project_from_env()?))).or_else(by_remote).ok_or_else(|| {
            InputError::new("cannot tell which project on GitHub or GitLab this is").hint(
                "set GITHUB_REPOSITORY or CI_PROJECT_ID, and for a server of your own GITHUB_API_URL or CI_API_V4_URL",
            )
        })?;
        let tokens = host.pick(&["GITHUB_TOKEN", "GH_TOKEN"][..], &["GITLAB_TOKEN"]);
        let token = tokens.iter().find_map(|name| env_var(name));
        let token = token.ok_or_else(|| {
            InputError::new(format!("there is no token for {name} in {}", tokens.join(" or ")))
        })?;
        let public = || {
            Url::parse(host.pick("https://api.github.com", "https://gitlab.com/api/v4")).expect("a valid URL")
        };
        let api = url_from_env(host.api_variable())?.unwrap_or_else(public);
        Ok(Self {
            host,
            api,
            name,
            client: ServiceClient::new(vec![("authorization".into(), format!("Bearer {token}"))], &[]),
        })
    }
}
