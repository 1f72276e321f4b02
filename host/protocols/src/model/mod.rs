//! Model APIs. `apis.rs` describes each one. The other files read requests and replies in any of them, and
//! write replies.

mod apis;
mod calls;
mod completion;
mod conversation;
mod description;
mod usage;
mod writer;

pub use apis::{Api, all};
pub use calls::*;
pub use completion::{Completion, ReplyFormat, Stop, ToolCall};
pub use conversation::{Conversation, Message, ToolResult, failure_signs, results_of};
pub use description::{ModelApi, Question};
pub use usage::*;
pub use writer::ReplyDetails;
