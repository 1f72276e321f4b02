//! The limits that only this crate enforces. `docs/reference/limits.md` lists them for users.

pub const MAX_EVENT_STREAMS: usize = 256;
