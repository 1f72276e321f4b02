//! Sends messages to the incoming webhooks of Slack and Discord.

use bulwark_common::InputError;
use serde_json::Value;
use url::Url;

use crate::client::ServiceClient;

#[derive(Clone, Copy)]
pub enum ChatService {
    Slack,
    Discord,
}

pub struct Webhook {
    pub chat: ChatService,
    url: Url,
}

impl ChatService {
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
    pub fn from_env() -> Result<Vec<Self>, InputError> {
        let mut webhooks = Vec::new();
        for chat in ChatService::ALL {
            webhooks.extend(crate::url_from_env(&chat.variable())?.map(|url| Self { chat, url }));
        }
        let hint = format!(
            "set {}; `--dry-run-notify` only shows the messages",
            ChatService::ALL.map(ChatService::variable).join(" or ")
        );
        if webhooks.is_empty() {
            Err(InputError::new("`--notify` has no webhook to send to").hint(hint))
        } else {
            Ok(webhooks)
        }
    }

    pub fn send(&self, message: &Value) -> Result<(), String> {
        let client =
            ServiceClient::new(Vec::new(), &[self.url.path().rsplit('/').next().unwrap_or_default()]);
        let sent = client.send_with_retries(|| client.send_json("POST", &self.url, Some(message)));
        sent.map(drop)
            .map_err(|failure| format!("the summary was not sent: {} {}", self.chat.name(), failure.message))
    }
}
