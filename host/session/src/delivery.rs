//! Where reports go: files, pull requests and chat.

use std::path::{Path, PathBuf};

use bulwark_common::InputError;
use bulwark_common::text::slug;
use bulwark_core::Target;
use bulwark_publish::chat::{ChatService, Webhook};
use bulwark_publish::git::Repository;
use bulwark_publish::project::HostedProject;
use bulwark_redact::{hide_secrets, without_known_secrets};
use bulwark_report::chat::ChatSummary;
use bulwark_report::terminal;
use bulwark_store::run_files;

use crate::disk;

pub struct Notifier {
    webhooks: Vec<Webhook>,
    is_dry_run: bool,
}

impl Notifier {
    pub fn new(notify: bool, is_dry_run: bool) -> Result<Self, InputError> {
        let webhooks = if notify && !is_dry_run { Webhook::from_env()? } else { Vec::new() };
        Ok(Self { webhooks, is_dry_run })
    }

    /// Sends a summary to each chat. A failure is only a warning.
    pub(crate) fn send(&self, summary: &ChatSummary) {
        let message = |chat| {
            let mut message = match chat {
                ChatService::Slack => summary.slack(),
                ChatService::Discord => summary.discord(),
            };
            hide_secrets(&mut message);
            message
        };
        for chat in ChatService::ALL.into_iter().filter(|_| self.is_dry_run) {
            terminal::print_stderr(&format!("{}: {}\n", chat.name().to_lowercase(), message(chat)));
        }
        for webhook in &self.webhooks {
            webhook
                .send(&message(webhook.chat))
                .unwrap_or_else(|cause| terminal::warn(&format!("{cause:#}")));
        }
    }
}

/// The report of a `check` or a `gate`, in each form.
pub(crate) struct Report {
    pub command: &'static str,
    pub json: String,
    pub markdown: String,
    pub junit: String,
    pub summary: ChatSummary,
}

impl Report {
    /// Returns the files for the run's folder.
    pub fn files(&self) -> run_files::Files {
        let files = [
            (format!("{}.json", self.command), &self.json),
            ("report.md".into(), &self.markdown),
            ("junit.xml".into(), &self.junit),
        ];
        files.into_iter().map(|(name, contents)| (name, contents.clone())).collect()
    }
}

/// Where a report is to go, besides the run's folder.
pub struct Delivery {
    pub junit: Option<PathBuf>,
    pub markdown: Option<PathBuf>,
    pub comment: bool,
    pub pull_request: Option<u64>,
    pub notifier: Notifier,
}

impl Delivery {
    /// Sends the report. A comment that fails is only a warning, since a fork's job has no token for it.
    pub(crate) fn send(&self, report: &Report, target: &Target) -> Result<(), InputError> {
        if self.comment {
            let folder = target.files.folder().unwrap_or(Path::new("."));
            let key = format!("{}-{}", report.command, slug(&target.name));
            if let Err(error) = post_comment(folder, self.pull_request, &key, &report.markdown) {
                let hint = error.hint.map_or(String::new(), |hint| format!(" ({hint})"));
                terminal::warn(&format!("the report was not posted: {}{hint}", error.message));
            }
        }
        self.notifier.send(&report.summary);
        for (path, text) in [(&self.junit, &report.junit), (&self.markdown, &report.markdown)] {
            if let Some(path) = path {
                disk::write(path, without_known_secrets(text).as_bytes())?;
            }
        }
        Ok(())
    }
}

/// Posts a comment on a pull request, or replaces the one with the same key.
pub fn post_comment(folder: &Path, number: Option<u64>, key: &str, markdown: &str) -> Result<(), InputError> {
    let remote = Repository::discover(folder).ok().and_then(|repository| repository.remote_url("origin"));
    HostedProject::find(remote.as_deref())?.upsert_comment(number, key, markdown)
}
