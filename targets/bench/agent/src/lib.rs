//! The benchmark's conversation, over `wasi:http`.

mod conversation;
mod model;

use bulwark_sdk::agent::{Request, env};

bulwark_sdk::export_agent!(run);

fn run(_ticket: String) -> Result<String, String> {
    // The peers call their model as a plain function, so the benchmark measures that too.
    let decide = env("LOCAL_MODEL").map(|_| model::decide as _);
    conversation::converse(decide, |path, body, timeout_ms| {
        let request = Request::post(format!("https://shop.example.com/{path}")).json(body);
        Ok(timeout_ms.into_iter().fold(request, Request::timeout_ms).send()?.body)
    })
}
