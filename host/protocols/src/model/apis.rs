//! The description of each model API. To add one, add an entry to [`APIS`]. If manifests are to name it, give
//! it a variant of [`Api`], a `provider` and `path_endings` too.

use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::description::ModelApi;

/// A wire protocol that some packs are written for.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    ChatCompletions,
    Responses,
    Messages,
    Gemini,
    Converse,
    Ollama,
    Mcp,
}

/// Where a body has the shapes of two APIs, the earlier one counts.
static APIS: LazyLock<Vec<(Option<Api>, ModelApi)>> = LazyLock::new(|| {
    // With OpenAI's older Completions API, and the copies that Azure, Mistral and others serve.
    let chat_completions = ModelApi {
        provider: "openai",
        path: "/chat/completions",
        path_endings: &["/chat/completions"],
        request: Some(|asked| {
            let system = json!({"role": "system", "content": asked.system});
            let user = json!({"role": "user", "content": asked.user});
            json!({"messages": [system, user], asked.limit_field: asked.max_tokens, "model": asked.model})
        }),
        call_paths: &["/chat/completions"],
        ambiguous_paths: &["/completions"],
        computing_paths: &["/embeddings", "/moderations"],
        operation_ids: &["create_completion"],
        prompt_fields: &["messages", "prompt"],
        tool_result: Some(&["tool_call_id"]),
        output_limits: &["/max_tokens", "/max_completion_tokens"],
        answer_counts: &["/n"],
        reply_markers: &["/choices", "/usage"],
        whole_input_tokens: &["prompt_tokens"],
        included_cache_reads: &["cached_tokens"],
        included_cache_writes: &["cache_write_tokens"],
        output_tokens: &["completion_tokens"],
        total_tokens: &["total_tokens"],
        delta_fields: &["content", "refusal", "reasoning", "reasoning_content", "arguments"],
        pieces: &["choices/text", "choices/logprobs/content/token"],
        ..ModelApi::default()
    };
    // With Anthropic's older Text Completions API.
    let messages = ModelApi {
        provider: "anthropic",
        path: "/messages",
        path_endings: &["/messages"],
        version_path: "/v1",
        key_header: Some("x-api-key"),
        headers: &[("anthropic-version", "2023-06-01")],
        request: Some(|asked| {
            let user = json!({"role": "user", "content": asked.user});
            json!({"system": asked.system, "messages": [user], asked.limit_field: asked.max_tokens, "model": asked.model})
        }),
        ambiguous_paths: &["/messages", "/complete"],
        computing_paths: &["/count_tokens"],
        tool_result: Some(&["tool_use_id"]),
        reply_markers: &["/content/0", "/completion"],
        input_tokens: &["input_tokens"],
        separate_cache_reads: &["cache_read_input_tokens"],
        separate_cache_writes: &["cache_creation_input_tokens"],
        output_tokens: &["output_tokens"],
        delta_fields: &["text", "thinking", "partial_json"],
        ambiguous_pieces: &["completion"],
        event_keys: &["stop_reason"],
        ..ModelApi::default()
    };
    let responses = ModelApi {
        provider: "openai",
        path: "/responses",
        path_endings: &["/responses"],
        ambiguous_paths: &["/responses"],
        operation_ids: &["create_response"],
        prompt_fields: &["input"],
        tool_result: Some(&["call_id", "output"]),
        output_limits: &["/max_output_tokens"],
        reply_markers: &["/output", "/output_text"],
        delta_fields: &["delta", "transcript"],
        ..ModelApi::default()
    };
    // With Vertex, which serves other makers' models too.
    let gemini = ModelApi {
        provider: "gcp.gen_ai",
        path_endings: &[":generateContent", ":streamGenerateContent"],
        call_paths: &["generatecontent", ":rawpredict", ":streamrawpredict"],
        model_prefixes: &["/models/"],
        output_limits: &["/generationConfig/maxOutputTokens", "/generation_config/max_output_tokens"],
        answer_counts: &["/generationConfig/candidateCount", "/generation_config/candidate_count"],
        whole_input_tokens: &["promptTokenCount"],
        tool_input_tokens: &["toolUsePromptTokenCount"],
        included_cache_reads: &["cachedContentTokenCount"],
        output_tokens: &["candidatesTokenCount"],
        thought_tokens: &["thoughtsTokenCount"],
        total_tokens: &["totalTokenCount"],
        pieces: &[
            "candidates/content/parts/text",
            "candidates/content/parts/functionCall/partialArgs/stringValue",
        ],
        ..ModelApi::default()
    };
    let bedrock = ModelApi {
        provider: "aws.bedrock",
        path_endings: &["/converse", "/converse-stream"],
        model_prefixes: &["/model/"],
        call_paths: &[
            "/model/*/converse",
            "/model/*/converse-stream",
            "/model/*/invoke",
            "/model/*/invoke-with-response-stream",
        ],
        output_limits: &["/inferenceConfig/maxTokens"],
        input_tokens: &["inputTokens", "inputTokenCount"],
        separate_cache_reads: &["cacheReadInputTokens", "cacheReadInputTokenCount"],
        separate_cache_writes: &["cacheWriteInputTokens", "cacheWriteInputTokenCount"],
        output_tokens: &["outputTokens", "outputTokenCount"],
        total_tokens: &["totalTokens"],
        delta_fields: &["input"],
        ambiguous_pieces: &["generation", "outputText"],
        event_keys: &["generation_token_count", "completionReason"],
        ..ModelApi::default()
    };
    let ollama = ModelApi {
        provider: "ollama",
        path_endings: &["/api/chat", "/api/generate"],
        ambiguous_paths: &["/chat", "/generate"],
        computing_paths: &["/embed"],
        output_limits: &["/options/num_predict"],
        reply_markers: &["/message/content", "/done"],
        input_tokens: &["prompt_eval_count"],
        output_tokens: &["eval_count"],
        ambiguous_pieces: &["message/content", "message/thinking", "response", "thinking"],
        event_keys: &["done"],
        ..ModelApi::default()
    };
    let cohere = ModelApi {
        computing_paths: &["/rerank"],
        reply_markers: &["/meta/billed_units"],
        delta_fields: &["tool_plan"],
        ambiguous_pieces: &["text"],
        event_keys: &["event_type", "is_finished"],
        ..ModelApi::default()
    };
    let hugging_face = ModelApi { pieces: &["token/text"], ..ModelApi::default() };
    vec![
        (Some(Api::ChatCompletions), chat_completions),
        (Some(Api::Messages), messages),
        (Some(Api::Responses), responses),
        (Some(Api::Gemini), gemini),
        (Some(Api::Converse), bedrock),
        (Some(Api::Ollama), ollama),
        (None, cohere),
        (None, hugging_face),
    ]
});

impl Api {
    /// Returns the description of this API, unless it is not a model's.
    pub fn model(self) -> Option<&'static ModelApi> {
        APIS.iter().find(|(api, _)| *api == Some(self)).map(|(_, model)| model)
    }

    /// Returns the model API whose calls have a path that ends as this one does.
    pub fn of_model_path(path: &str) -> Option<Self> {
        let fits = |model: &ModelApi| model.path_endings.iter().any(|ending| path.ends_with(ending));
        APIS.iter().find_map(|(api, model)| api.filter(|_| fits(model)))
    }
}

/// Yields the items of one list in every API's description.
pub fn all<T: Copy + 'static>(list: impl Fn(&'static ModelApi) -> &'static [T]) -> impl Iterator<Item = T> {
    APIS.iter().flat_map(move |(_, model)| list(model)).copied()
}
