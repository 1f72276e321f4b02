//! The built-in fixes. Each is a layer that knows nothing of any target.

mod backoff;
mod body;
mod cap_text;
mod cursor_cap;
mod fate;
mod fresh_read;
mod ground_answer;
mod guard;
mod hand_off;
mod idempotency;
mod intent;
mod loop_breaker;
mod phrase_filter;
mod recovery;
mod report_failure;
mod retry_after;
mod retry_completion;
mod run_budget;
mod schema;
mod stall;
mod timeout_retry;
mod validate_body;
mod waits;
mod whole_stream;

use bulwark_sdk::{ConfigError, pointer};

/// Refuses a list, at `place` in a configuration, that holds anything but JSON Pointers.
fn check_pointers(paths: &[String], place: &str) -> Result<(), ConfigError> {
    paths.iter().enumerate().try_for_each(|(index, path)| pointer::check(path, format!("{place}/{index}")))
}

/// Unlike the standard library's copy, it starts on the heap that the linker leaves. Growing a memory costs two system calls a trial.
#[cfg(all(target_arch = "wasm32", target_os = "unknown"))]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

bulwark_sdk::export_layers!(
    backoff::Backoff,
    timeout_retry::TimeoutRetry,
    retry_after::RetryAfter,
    idempotency::Idempotency,
    validate_body::ValidateBody,
    whole_stream::WholeStream,
    retry_completion::RetryCompletion,
    cap_text::CapText,
    fresh_read::FreshRead,
    cursor_cap::CursorCap,
    ground_answer::GroundAnswer,
    phrase_filter::PhraseFilter,
    loop_breaker::LoopBreaker,
    run_budget::RunBudget,
    guard::Guard,
    hand_off::HandOff,
    report_failure::ReportFailure,
);
