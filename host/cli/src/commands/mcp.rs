//! `bulwark mcp`.

use anyhow::Result;

#[derive(clap::Args)]
pub struct Mcp {
    /// The server's service name in the manifest
    ///
    /// Give each MCP server its own name.
    #[arg(long, default_value = "tools")]
    name: String,
    /// The command that starts the MCP server
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<String>,
}

pub fn run(args: Mcp) -> Result<bool> {
    match bulwark_native::wrap_mcp_server(&args.name, &args.command)? {}
}
