//! What there is to say of a model API.

use serde_json::Value;

pub type Names = &'static [&'static str];

/// One model API. The lists of all APIs are read together, since gateways and local servers mix their
/// shapes, so a name that another API has already need not be repeated.
#[derive(Default)]
pub struct ModelApi {
    /// The provider's name in exported traces.
    pub provider: &'static str,
    /// The path below the base URL to which Bulwark's own calls go. It is empty if it would hold the model's name.
    pub path: &'static str,
    /// The endings of a path by which an endpoint is known to have this API.
    pub path_endings: Names,
    /// What a base URL must end in, if users leave it out.
    pub version_path: &'static str,
    /// The header that holds the key, unless it is a bearer token.
    pub key_header: Option<&'static str>,
    /// The other headers that a request needs.
    pub headers: &'static [(&'static str, &'static str)],
    /// Builds the body of a request from Bulwark's own client.
    pub request: Option<fn(&Question) -> Value>,

    /// Path endings, in lower case, that only a model call has. What comes before a `*` may be anywhere.
    pub call_paths: Names,
    /// Path endings that are a model call only if the body names a model.
    pub ambiguous_paths: Names,
    /// Path endings at which a model computes a result and stores nothing.
    pub computing_paths: Names,
    /// The `operationId`s of model calls in the provider's OpenAPI document, in snake case.
    pub operation_ids: Names,
    /// What comes before the model's name, if the path holds it.
    pub model_prefixes: Names,

    /// The request's fields that hold the prompt.
    pub prompt_fields: Names,
    /// The fields that make an item of a request a tool's result. The first holds the id of the call.
    pub tool_result: Option<Names>,
    /// Pointers to the request's limit on the length of an answer.
    pub output_limits: Names,
    /// Pointers to the number of answers that the request asks for.
    pub answer_counts: Names,

    /// Pointers of which every reply has at least one.
    pub reply_markers: Names,

    // The fields, at any depth of a reply or a stream, that count tokens.
    pub input_tokens: Names,
    /// Input that includes cached tokens, even beside a separate count of them.
    pub whole_input_tokens: Names,
    pub tool_input_tokens: Names,
    /// Cached tokens are either included in the input or separate from it.
    pub included_cache_reads: Names,
    pub separate_cache_reads: Names,
    pub included_cache_writes: Names,
    pub separate_cache_writes: Names,
    pub output_tokens: Names,
    /// Reasoning that is not included in the output.
    pub thought_tokens: Names,
    pub total_tokens: Names,

    /// The fields of a stream's event that hold a piece of text, anywhere below a `delta`.
    pub delta_fields: Names,
    /// The other places of such pieces, as field names joined by `/`.
    pub pieces: Names,
    /// Places that ordinary records have too. They count only in an event with one of `event_keys`.
    pub ambiguous_pieces: Names,
    pub event_keys: Names,
}

/// What Bulwark's own client asks a model.
pub struct Question<'a> {
    pub model: &'a str,
    pub system: &'a str,
    pub user: &'a str,
    /// The name of the token limit, on which servers of one API differ.
    pub limit_field: &'a str,
    pub max_tokens: u64,
}
