//! `bulwark record`.

use anyhow::Result;
use bulwark_report::terminal;
use bulwark_session::{new_target, print};

use crate::flags::DraftFlags;

#[derive(clap::Args)]
#[command(after_help = "The task is read from stdin. With none there, the target's own tasks are recorded.")]
pub struct Record {
    #[command(flatten)]
    drafting: DraftFlags,
    /// A later user message in the conversation; repeatable
    #[arg(long, value_name = "TEXT")]
    then: Vec<String>,
}

pub fn run(args: Record) -> Result<bool> {
    let json = args.drafting.json;
    let (report, is_complete) = new_target::record(&args.drafting.options(), &args.then)?;
    print(json, &report, terminal::imported).map(|()| is_complete)
}
