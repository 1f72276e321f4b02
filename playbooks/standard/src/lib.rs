//! The built-in fixes. Each is a layer that knows nothing of any target.

mod backoff;
mod guard;
mod hand_off;
mod idempotency;
mod intent;
mod loop_breaker;
mod phrase_filter;
mod recovery;
mod retry_after;
mod run_budget;
mod timeout_retry;
mod validate_body;

bulwark_sdk::export_layers!(
    backoff::Backoff,
    timeout_retry::TimeoutRetry,
    retry_after::RetryAfter,
    idempotency::Idempotency,
    validate_body::ValidateBody,
    phrase_filter::PhraseFilter,
    loop_breaker::LoopBreaker,
    run_budget::RunBudget,
    guard::Guard,
    hand_off::HandOff,
);
