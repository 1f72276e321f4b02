//! Sends messages to the incoming webhooks of Slack and Discord.

use anyhow::anyhow;
use bulwark_common::InputError;
use serde_json::Value;
use url::Url;

use crate::client::{ServiceClient, webhook_secret};
use crate::env;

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
            if let Some(url) = env::url(&chat.variable())? {
                webhooks.push(Self { chat, url });
            }
        }
        if webhooks.is_empty() {
            let variables = ChatService::ALL.map(ChatService::variable).join(" or ");
            let hint = format!("set {variables}; `--dry-run-notify` only shows the messages");
            return Err(InputError::new("`--notify` has no webhook to send to").hint(hint));
        }
        Ok(webhooks)
    }

    pub fn send(&self, message: &Value) -> anyhow::Result<()> {
        let client = ServiceClient::new(Vec::new(), &[webhook_secret(&self.url)]);
        let sent = client.call("POST", &self.url, Some(message));
        sent.map(drop).map_err(|error| anyhow!("the summary was not sent: {} {error}", self.chat.name()))
    }
}
