//! Recognises a model call, in whichever API it is.

use serde_json::Value;

use super::apis::{Api, all};

/// Whether a POST to this path calls a model. `names_a_model` says that its body has a `model`.
pub fn is_call(path: &str, names_a_model: bool) -> bool {
    let path = path.trim_end_matches('/').to_lowercase();
    let fits = |pattern: &str| {
        let (inside, ending) = pattern.split_once('*').unwrap_or(("", pattern));
        path.contains(inside) && path.ends_with(ending)
    };
    all(|api| api.call_paths).any(fits) || (names_a_model && all(|api| api.ambiguous_paths).any(fits))
}

/// Returns the header that holds the key of an endpoint with this API.
pub fn key_header(api: Option<Api>) -> &'static str {
    api.and_then(|api| api.model()?.key_header).unwrap_or("authorization")
}

/// Returns the name of the model that a request asks for.
pub fn requested_model<'a>(body: &'a Value, path: &'a str) -> Option<&'a str> {
    let in_path = |prefix| path.rsplit_once(prefix)?.1.split([':', '/']).next();
    body["model"].as_str().or_else(|| all(|api| api.model_prefixes).find_map(in_path))
}

/// If an item of a request is a tool's result, returns the id of the call that it answers.
pub fn answered_call(item: &Value) -> Option<&str> {
    let is_it = |fields: &&[&str]| fields.iter().all(|field| item.get(field).is_some());
    item[all(|api| api.tool_result.as_slice()).find(is_it)?[0]].as_str()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_models_of_every_cloud_are_known() {
        for path in [
            "/model/nova%3A0/converse-stream",
            "/v1/models/claude:rawPredict",
            "/v1beta/models/g:streamGenerateContent",
        ] {
            assert!(is_call(path, false), "{path}");
        }
        assert_eq!([true, false].map(|names_a_model| is_call("/v1/messages", names_a_model)), [true, false]);
        assert!(!is_call("/functions/f/invoke", true));
    }

    #[test]
    fn a_path_gives_the_api_and_its_key_header() {
        let apis =
            ["/v1/chat/completions", "/responses", "/v1/messages", "/api/chat"].map(Api::of_model_path);
        assert_eq!(
            apis,
            [Some(Api::ChatCompletions), Some(Api::Responses), Some(Api::Messages), Some(Api::Ollama)]
        );
        assert_eq!(apis.map(key_header), ["authorization", "authorization", "x-api-key", "authorization"]);
    }

    #[test]
    fn the_model_is_named_in_the_body_or_else_in_the_path() {
        let path = "/v1beta/models/gemini:generateContent";
        assert_eq!(requested_model(&json!({"model": "m"}), path), Some("m"));
        assert_eq!(requested_model(&json!({}), path), Some("gemini"));
        assert_eq!(requested_model(&json!({}), "/v1/messages"), None);
    }

    #[test]
    fn only_a_result_answers_a_call() {
        let items = [
            json!({"tool_call_id": "a"}),
            json!({"tool_use_id": "b"}),
            json!({"call_id": "c", "output": ""}),
            json!({"call_id": "d", "arguments": "{}"}),
            json!("text"),
        ];
        assert_eq!(items.each_ref().map(answered_call), [Some("a"), Some("b"), Some("c"), None, None]);
    }
}
