//! Sends messages to the incoming webhooks of Slack and Discord.

use bulwark_common::InputError;
use serde_json::Value;
use url::Url;

use crate::http::Client;

#[derive(Clone, Copy)]
pub enum Chat {
    Slack,
    Discord,
}

pub struct Webhook {
    pub chat: Chat,
    url: Url,
}

impl Chat {
    pub const ALL: [Self; 2] = [Self::Slack, Self::Discord];

    pub fn name(self) -> &'static str {
        match self {
            Self::Slack => "Slack",
            Self::Discord => "Discord",
        }
    }

    fn variable(self) -> String {
        format!("{}_WEBHOOK_URL", self.name().to_uppercase())
    }
}

impl Webhook {
    /// Returns the webhooks that the environment sets. It is an error if there is none.
    pub fn all() -> Result<Vec<Self>, InputError> {
        let mut webhooks = Vec::new();
        for chat in Chat::ALL {
            webhooks.extend(crate::url_in(&chat.variable())?.map(|url| Self { chat, url }));
        }
        let hint = format!(
            "set {}; `--dry-run-notify` only shows the messages",
            Chat::ALL.map(Chat::variable).join(" or ")
        );
        if webhooks.is_empty() {
            Err(InputError::new("`--notify` has no webhook to send to").hint(hint))
        } else {
            Ok(webhooks)
        }
    }

    pub fn send(&self, message: &Value) -> Result<(), String> {
        let client = Client::new(Vec::new(), &[self.url.path().rsplit('/').next().unwrap_or_default()]);
        let sent = client.persist(|| client.json("POST", &self.url, Some(message)));
        sent.map(drop)
            .map_err(|failure| format!("the summary was not sent: {} {}", self.chat.name(), failure.says))
    }
}
