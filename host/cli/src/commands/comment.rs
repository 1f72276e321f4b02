//! `bulwark comment`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_publish::project::check_key;
use bulwark_redact::without_secrets;
use bulwark_session::{delivery, disk};

#[derive(clap::Args)]
pub struct Comment {
    /// The Markdown file to post
    file: PathBuf,
    /// A later comment with the same key replaces this one
    ///
    /// A key is 1 to 100 letters, digits, `-`, `_` or `.`. The `--comment` flag uses the keys check-TARGET
    /// and gate-TARGET.
    #[arg(long, default_value = "report", value_parser = check_key)]
    key: String,
    /// The pull request's number [default: the CI job's]
    #[arg(long, value_name = "N")]
    pull_request: Option<u64>,
}

pub fn run(args: Comment) -> Result<()> {
    let markdown = disk::read_text(&args.file, MAX_TEXT_FILE_BYTES)?;
    let text = without_secrets(&markdown.text);
    Ok(delivery::post_comment(Path::new("."), args.pull_request, &args.key, &text)?)
}
