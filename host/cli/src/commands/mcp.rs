//! `bulwark mcp`.

use anyhow::Result;

#[derive(clap::Args)]
pub struct Mcp {
    /// The service that its tools belong to
    #[arg(long, default_value = "tools")]
    name: String,
    /// The server
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<String>,
}

pub fn run(args: Mcp) -> Result<bool> {
    match bulwark_native::wrap_mcp_server(&args.name, &args.command)? {}
}
