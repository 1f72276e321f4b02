//! Where reports go: files, pull requests and chat. And `comment`.

use std::path::Path;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_common::text::slug;
use bulwark_publish::chat::{ChatService, Webhook};
use bulwark_publish::git::Repository;
use bulwark_publish::project::HostedProject;
use bulwark_report::chat::ChatSummary;
use bulwark_report::terminal;
use bulwark_store::run_files;

use crate::session::Session;
use crate::{args, disk};

pub struct Notifier {
    webhooks: Vec<Webhook>,
    is_dry_run: bool,
}

impl Notifier {
    pub fn new(args: &args::Notify) -> Result<Self, InputError> {
        let webhooks = if args.notify && !args.dry_run_notify { Webhook::from_env()? } else { Vec::new() };
        Ok(Self { webhooks, is_dry_run: args.dry_run_notify })
    }

    /// A message that cannot be sent is a warning.
    pub fn send(&self, summary: &ChatSummary) {
        let message = |chat| {
            let mut message = match chat {
                ChatService::Slack => summary.slack(),
                ChatService::Discord => summary.discord(),
            };
            bulwark_redact::hide_secrets(&mut message);
            message
        };
        for chat in ChatService::ALL.into_iter().filter(|_| self.is_dry_run) {
            terminal::print_stderr(&format!("{}: {}\n", chat.name().to_lowercase(), message(chat)));
        }
        for webhook in &self.webhooks {
            webhook.send(&message(webhook.chat)).unwrap_or_else(|cause| terminal::warn(&cause));
        }
    }
}

/// The report of a `check` or a `gate`, in each form.
pub struct Report {
    pub command: &'static str,
    pub json: String,
    pub markdown: String,
    pub junit: String,
    pub summary: ChatSummary,
}

impl Report {
    /// For the run's folder.
    pub fn files(&self) -> run_files::Files {
        let files = [
            (format!("{}.json", self.command), &self.json),
            ("report.md".into(), &self.markdown),
            ("junit.xml".into(), &self.junit),
        ];
        files.into_iter().map(|(name, contents)| (name, contents.clone())).collect()
    }

    /// A comment that cannot be posted is a warning, since a fork's job has no token that could.
    pub fn deliver(
        &self,
        session: &Session,
        args: &args::Reports,
        notifier: &Notifier,
    ) -> Result<(), InputError> {
        let target = &session.runner.target;
        if args.comment {
            let (folder, key) = (
                target.files.folder().unwrap_or(Path::new(".")),
                format!("{}-{}", self.command, slug(&target.name)),
            );
            if let Err(error) = post(folder, args.pull_request, &key, &self.markdown) {
                let hint = error.hint.map_or(String::new(), |hint| format!(" ({hint})"));
                terminal::warn(&format!("the report was not posted: {}{hint}", error.message));
            }
        }
        notifier.send(&self.summary);
        let files = [(&args.junit, &self.junit), (&args.markdown, &self.markdown)];
        files.into_iter().try_for_each(|(path, contents)| {
            path.iter().try_for_each(|path| {
                disk::write(path, bulwark_redact::without_known_secrets(contents).as_bytes())
            })
        })
    }
}

fn post(folder: &Path, number: Option<u64>, key: &str, markdown: &str) -> Result<(), InputError> {
    let remote = Repository::discover(folder).ok().and_then(|repository| repository.remote_url("origin"));
    HostedProject::find(remote.as_deref())?.upsert_comment(number, key, markdown)
}

pub fn comment(args: &args::Comment) -> Result<bool> {
    let markdown = disk::text(&args.file, MAX_TEXT_FILE_BYTES)?;
    post(Path::new("."), args.pull_request, &args.key, &bulwark_redact::without_secrets(&markdown.text))?;
    Ok(true)
}
