//! The limits of an audit of contracts. `docs/reference/contracts.md` lists them.

use std::time::Duration;

pub const MAX_FILES: usize = 200_000;
pub const MAX_COPIED_BYTES: u64 = 2 << 30;
/// The properties file and all the files of background, together.
pub const MAX_DOCUMENT_BYTES: usize = 200_000;
pub const MAX_PROPERTIES: usize = 200;
/// The source in one prompt. A larger scope is shown in parts.
pub const SOURCE_BYTES_AT_ONCE: usize = 200_000;
/// The claims that are kept of one answer.
pub const MAX_CLAIMS: usize = 250;
pub const MAX_MODEL_SOURCE_BYTES: usize = 100_000;
/// A model's test is tried once, and twice more with what went wrong.
pub const ATTEMPTS: usize = 3;
/// The end of a tool's output that goes into a message, or back to a model.
pub const LOG_CHARS: usize = 4_000;
pub const BUILD_LIMIT: Duration = Duration::from_secs(30 * 60);
