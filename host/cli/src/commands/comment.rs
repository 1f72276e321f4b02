//! `bulwark comment`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_publish::project::check_key;
use bulwark_redact::without_secrets;
use bulwark_session::{delivery, disk};

#[derive(clap::Args)]
pub struct Comment {
    /// The Markdown, which is posted as it is
    file: PathBuf,
    /// A later comment with the same key replaces this one
    #[arg(long, default_value = "report", value_parser = check_key)]
    key: String,
    /// The request's number [default: that of the CI job]
    #[arg(long, value_name = "N")]
    pull_request: Option<u64>,
}

pub fn run(args: Comment) -> Result<()> {
    let markdown = disk::read_text(&args.file, MAX_TEXT_FILE_BYTES)?;
    let text = without_secrets(&markdown.text);
    Ok(delivery::post_comment(Path::new("."), args.pull_request, &args.key, &text)?)
}
