//! Chooses the model and URL for each role. They come from the user's environment, never from a target.

use bulwark_common::InputError;
use bulwark_common::limits::MAX_NAME_CHARS;
use url::Url;

use crate::{Price, env_var};

#[derive(Debug, Clone, Copy, PartialEq)]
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
        match self {
            Self::Blue => "blue",
            Self::Red => "red",
            Self::Rules => "rules",
            Self::Analyst => "analyst",
            Self::Reviewer => "reviewer",
            Self::Grader => "grader",
            Self::Investigator => "investigator",
            Self::Verifier => "verifier",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ModelProtocol {
    Messages,
    ChatCompletions,
}

struct Provider {
    name: &'static str,
    protocol: ModelProtocol,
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

/// The supported providers. If several are set up, the first is the default.
const PROVIDERS: [Provider; 3] = [
    Provider {
        name: "anthropic",
        protocol: ModelProtocol::Messages,
        prefix: "ANTHROPIC",
        url: "https://api.anthropic.com",
        model: Some("claude-sonnet-5-6"),
    },
    Provider {
        name: "openai",
        protocol: ModelProtocol::ChatCompletions,
        prefix: "OPENAI",
        url: "https://api.openai.com/v1",
        model: Some("gpt-6.2-sol"),
    },
    Provider {
        name: "0g",
        protocol: ModelProtocol::ChatCompletions,
        prefix: "ZG_ROUTER",
        url: "https://router-api.0g.ai/v1",
        model: None,
    },
];

#[derive(Clone)]
pub struct ModelConfig {
    pub provider: &'static str,
    pub name: String,
    pub protocol: ModelProtocol,
    /// The base URL, to which `/messages` or `/chat/completions` is added.
    pub url: Url,
    /// The variable that holds the key. A local server may need none.
    pub key_env: Option<String>,
    /// Whether the key is sent as a bearer token in `authorization`, and not in `x-api-key`.
    pub is_bearer: bool,
    pub price: Price,
}

impl Provider {
    fn setting(&self, suffix: &str) -> Option<String> {
        env_var(&format!("{}_{suffix}", self.prefix))
    }

    fn key_env(&self) -> Option<String> {
        ["API_KEY", "AUTH_TOKEN"]
            .iter()
            .map(|suffix| format!("{}_{suffix}", self.prefix))
            .find(|name| env_var(name).is_some())
    }

    fn is_set_up(&self) -> bool {
        self.key_env().is_some() || self.setting("BASE_URL").is_some()
    }

    fn url(&self) -> Result<Url, InputError> {
        let text = self.setting("BASE_URL").unwrap_or(self.url.into());
        let is_plain = |url: &Url| {
            matches!(url.scheme(), "http" | "https") && url.query().is_none() && url.password().is_none()
        };
        // The value is not shown, since it may hold a key.
        let mut url = Url::parse(&text).ok().filter(is_plain).ok_or_else(|| {
            InputError::new(format!(
                "{}_BASE_URL is not an http or https URL with no query and no password",
                self.prefix
            ))
        })?;
        let path = url.path().trim_end_matches('/').to_owned();
        let lacks_version = self.protocol == ModelProtocol::Messages && !path.ends_with("/v1");
        url.set_path(&if lacks_version { path + "/v1" } else { path });
        Ok(url)
    }

    fn model(&self, name: Option<&str>) -> Result<ModelConfig, InputError> {
        let prefix = self.prefix;
        if !self.is_set_up() {
            let error = InputError::new(format!("the provider `{}` is not set up", self.name));
            return Err(
                error.hint(format!("set {prefix}_API_KEY, or {prefix}_BASE_URL for a server of your own"))
            );
        }
        let name = name.map(String::from).or(self.setting("MODEL")).or(self.model.map(Into::into));
        let name = name
            .ok_or_else(|| InputError::new(format!("name a model of `{}` in {prefix}_MODEL", self.name)))?;
        if !(1..=MAX_NAME_CHARS).contains(&name.len())
            || !name.chars().all(|character| character.is_ascii_graphic())
        {
            return Err(InputError::new(format!(
                "a model's name is 1 to {MAX_NAME_CHARS} ASCII characters, with no space"
            )));
        }
        let key_env = self.key_env();
        Ok(ModelConfig {
            provider: self.name,
            protocol: self.protocol,
            url: self.url()?,
            is_bearer: self.protocol != ModelProtocol::Messages
                || key_env.as_ref().is_some_and(|name| name.ends_with("TOKEN")),
            price: Price::from_env(&[&format!("{}:{name}", self.name), &name])?,
            key_env,
            name,
        })
    }
}

impl ModelConfig {
    pub fn not_set_up_error() -> InputError {
        InputError::new("no model is set up").hint(
            "set ANTHROPIC_API_KEY, OPENAI_API_KEY or ZG_ROUTER_API_KEY, or OPENAI_BASE_URL for a local server",
        )
    }

    /// Resolves a model from `PROVIDER:NAME`, or from a provider or a name alone.
    pub fn named(text: &str) -> Result<Self, InputError> {
        let (first, rest) = text.split_once(':').map_or((text, None), |(first, rest)| (first, Some(rest)));
        if let Some(provider) = PROVIDERS.iter().find(|provider| provider.name == first) {
            return provider.model(rest);
        }
        let set_up = || PROVIDERS.iter().filter(|provider| provider.is_set_up());
        let fitting = set_up()
            .find(|provider| (provider.protocol == ModelProtocol::Messages) == text.starts_with("claude"));
        fitting.or_else(|| set_up().next()).ok_or_else(Self::not_set_up_error)?.model(Some(text))
    }

    /// Picks a role's model, if there is one: `chosen` on the command line, or else from the environment.
    pub fn for_role(role: ModelRole, chosen: Option<&str>) -> Result<Option<Self>, InputError> {
        let own = || env_var(&format!("BULWARK_MODEL_{}", role.name().to_uppercase()));
        match chosen.map(String::from).or_else(own).or_else(|| env_var("BULWARK_MODEL")) {
            Some(text) => Self::named(&text).map(Some),
            None => PROVIDERS
                .iter()
                .find(|provider| provider.is_set_up())
                .map(|provider| provider.model(None))
                .transpose(),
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
        let Some(name) = env_var("BULWARK_MODEL_VERIFIER") else {
            return Ok(PROVIDERS.iter().filter_map(|provider| provider.model(None).ok()).find(is_other));
        };
        let error = InputError::new(format!(
            "the verifier `{name}` is of the same family as the investigator, {}",
            self.label()
        ));
        Some(Self::named(&name)?)
            .filter(is_other)
            .map(Some)
            .ok_or(error.hint("name another in BULWARK_MODEL_VERIFIER"))
    }

    pub fn label(&self) -> String {
        format!("{}:{}", self.provider, self.name)
    }
}

/// Whether a variable of this name may hold the key of one of the providers.
pub fn is_key_variable(name: &str) -> bool {
    PROVIDERS
        .iter()
        .any(|provider| matches!(name.strip_prefix(provider.prefix), Some("_API_KEY" | "_AUTH_TOKEN")))
}
