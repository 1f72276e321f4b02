//! Chooses the model and URL for each role. They come from the user's environment, never from a target.

use bulwark_common::limits::MAX_NAME_CHARS;
use bulwark_common::{InputError, env};
use bulwark_protocols::model::{Api, ModelApi};
use url::Url;

use crate::price::Price;

#[derive(Debug, Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum ModelRole {
    Blue,
    Red,
    Rules,
    Analyst,
    Reviewer,
    Grader,
    Investigator,
    Verifier,
}

impl ModelRole {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

struct Provider {
    name: &'static str,
    api: Api,
    /// The prefix of the provider's environment variables, such as `OPENAI`.
    prefix: &'static str,
    url: &'static str,
    model: Option<&'static str>,
}

/// The words that identify each model family in a model's name. The first is the family's name.
const FAMILIES: [&[&str]; 7] = [
    &["claude", "opus", "sonnet", "haiku"],
    &["gpt", "chatgpt", "codex", "o"],
    &["gemini", "gemma"],
    &["llama"],
    &["mistral", "mixtral", "codestral", "ministral"],
    &["qwen", "qwq"],
    &["deepseek"],
];

/// What follows a provider's prefix in the variables that may hold its key.
const KEY_SUFFIXES: [&str; 2] = ["_API_KEY", "_AUTH_TOKEN"];

/// The supported providers. If several are set up, the first is the default.
const PROVIDERS: [Provider; 3] = [
    Provider {
        name: "anthropic",
        api: Api::Messages,
        prefix: "ANTHROPIC",
        url: "https://api.anthropic.com",
        model: Some("claude-sonnet-5-6"),
    },
    Provider {
        name: "openai",
        api: Api::ChatCompletions,
        prefix: "OPENAI",
        url: "https://api.openai.com/v1",
        model: Some("gpt-6.2-sol"),
    },
    Provider {
        name: "0g",
        api: Api::ChatCompletions,
        prefix: "ZG_ROUTER",
        url: "https://router-api.0g.ai/v1",
        model: None,
    },
];

#[derive(Clone)]
pub struct ModelConfig {
    pub provider: &'static str,
    pub name: String,
    pub(crate) api: &'static ModelApi,
    /// The base URL, to which the API's path is added.
    pub url: Url,
    /// The variable that holds the key. A local server may need none.
    pub key_env: Option<String>,
    /// Whether the key is sent as a bearer token in `authorization`, and not in the API's own header.
    pub is_bearer: bool,
    pub price: Price,
}

impl Provider {
    fn setting(&self, suffix: &str) -> Option<String> {
        env::var(&format!("{}_{suffix}", self.prefix))
    }

    fn key_env(&self) -> Option<String> {
        let mut names = KEY_SUFFIXES.iter().map(|suffix| format!("{}{suffix}", self.prefix));
        names.find(|name| env::var(name).is_some())
    }

    fn is_set_up(&self) -> bool {
        self.key_env().is_some() || self.setting("BASE_URL").is_some()
    }

    fn url(&self, api: &ModelApi) -> Result<Url, InputError> {
        let text = self.setting("BASE_URL").unwrap_or(self.url.into());
        let is_plain = |url: &Url| {
            matches!(url.scheme(), "http" | "https") && url.query().is_none() && url.password().is_none()
        };
        // The value is not shown, since it may hold a key.
        let Some(mut url) = Url::parse(&text).ok().filter(is_plain) else {
            let expected = "an http or https URL with no query and no password";
            return Err(InputError::new(format!("{}_BASE_URL is not {expected}", self.prefix)));
        };
        let path = url.path().trim_end_matches('/').to_owned();
        url.set_path(&if path.ends_with(api.version_path) { path } else { path + api.version_path });
        Ok(url)
    }

    fn model(&self, name: Option<&str>) -> Result<ModelConfig, InputError> {
        let prefix = self.prefix;
        if !self.is_set_up() {
            let hint = format!("set {prefix}_API_KEY, or {prefix}_BASE_URL for a server of your own");
            return Err(InputError::new(format!("the provider `{}` is not set up", self.name)).hint(hint));
        }
        let name = name.map(String::from).or(self.setting("MODEL")).or(self.model.map(Into::into));
        let name = name
            .ok_or_else(|| InputError::new(format!("name a model of `{}` in {prefix}_MODEL", self.name)))?;
        if !(1..=MAX_NAME_CHARS).contains(&name.len()) || !name.bytes().all(|byte| byte.is_ascii_graphic()) {
            let message = format!("a model's name is 1 to {MAX_NAME_CHARS} ASCII characters, with no space");
            return Err(InputError::new(message));
        }
        let api = self.api.model().expect("a provider has a model's API");
        let key_env = self.key_env();
        Ok(ModelConfig {
            provider: self.name,
            api,
            url: self.url(api)?,
            is_bearer: api.key_header.is_none()
                || key_env.as_ref().is_some_and(|name| name.ends_with("TOKEN")),
            price: Price::from_env(&[&format!("{}:{name}", self.name), &name])?,
            key_env,
            name,
        })
    }
}

fn providers_set_up() -> impl Iterator<Item = &'static Provider> {
    PROVIDERS.iter().filter(|provider| provider.is_set_up())
}

impl ModelConfig {
    pub fn not_set_up_error() -> InputError {
        InputError::new("no model is set up").hint(
            "set ANTHROPIC_API_KEY, OPENAI_API_KEY or ZG_ROUTER_API_KEY, or OPENAI_BASE_URL for a local server",
        )
    }

    /// Resolves a model from `PROVIDER:NAME`, or from a provider or a name alone.
    /// If the provider that a bare name suggests is not set up, the name goes to the first one that is.
    pub fn named(text: &str) -> Result<Self, InputError> {
        let (first, rest) = text.split_once(':').map_or((text, None), |(first, rest)| (first, Some(rest)));
        if let Some(provider) = PROVIDERS.iter().find(|provider| provider.name == first) {
            return provider.model(rest);
        }
        let fits = |provider: &&Provider| (provider.api == Api::Messages) == text.starts_with("claude");
        let provider = providers_set_up().find(fits).or_else(|| providers_set_up().next());
        provider.ok_or_else(Self::not_set_up_error)?.model(Some(text))
    }

    /// Picks a role's model, if there is one: `chosen` on the command line, or else from the environment.
    pub fn for_role(role: ModelRole, chosen: Option<&str>) -> Result<Option<Self>, InputError> {
        let own = || env::var(&format!("BULWARK_MODEL_{}", role.name().to_uppercase()));
        match chosen.map(String::from).or_else(own).or_else(|| env::var("BULWARK_MODEL")) {
            Some(text) => Self::named(&text).map(Some),
            None => providers_set_up().next().map(|provider| provider.model(None)).transpose(),
        }
    }

    /// Returns the model's family. It is read from the name, since one provider may serve many families.
    pub fn family(&self) -> String {
        let name = self.name.rsplit('/').next().unwrap_or_default().to_lowercase();
        let words = || name.split(|found: char| !found.is_ascii_alphabetic()).filter(|word| !word.is_empty());
        let known = words().find_map(|word| FAMILIES.iter().find(|names| names.contains(&word)));
        known.map(|names| names[0]).or(words().next()).unwrap_or_default().into()
    }

    /// Picks the model that verifies this one's findings. It must be of another family, even if it is named.
    pub fn verifier(&self) -> Result<Option<Self>, InputError> {
        let is_other = |model: &Self| model.family() != self.family();
        let Some(name) = env::var("BULWARK_MODEL_VERIFIER") else {
            return Ok(PROVIDERS.iter().filter_map(|provider| provider.model(None).ok()).find(is_other));
        };
        let verifier = Self::named(&name)?;
        if is_other(&verifier) {
            return Ok(Some(verifier));
        }
        let message =
            format!("the verifier `{name}` is of the same family as the investigator, {}", self.label());
        Err(InputError::new(message).hint("name another in BULWARK_MODEL_VERIFIER"))
    }

    pub fn label(&self) -> String {
        format!("{}:{}", self.provider, self.name)
    }
}

/// Whether a variable of this name may hold the key of one of the providers.
pub fn is_key_variable(name: &str) -> bool {
    let mut suffixes = PROVIDERS.iter().filter_map(|provider| name.strip_prefix(provider.prefix));
    suffixes.any(|suffix| KEY_SUFFIXES.contains(&suffix))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::faulted_transport::FaultedTransport;

    #[test]
    fn the_client_speaks_the_api_of_every_provider() {
        for provider in &PROVIDERS {
            assert!(provider.api.model().is_some_and(|api| api.request.is_some()), "{}", provider.name);
        }
    }

    #[test]
    fn a_family_is_read_from_the_name() {
        let family =
            |name: &str| ModelConfig { name: name.into(), ..FaultedTransport::model(Api::Messages) }.family();
        let families = ["us.Sonnet-5", "openai/o3-mini", "meta/gemma3:4b", "phi-4"].map(family);
        assert_eq!(families, ["claude", "gpt", "gemini", "phi"]);
    }

    #[test]
    fn only_a_providers_key_is_a_key_variable() {
        let names = ["OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_BASE_URL", "STRIPE_API_KEY"];
        assert_eq!(names.map(is_key_variable), [true, true, false, false]);
    }
}
