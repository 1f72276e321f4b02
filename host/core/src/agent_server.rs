//! An agent that is a long-running HTTP server, and the requests that drive it.

use bulwark_common::InputError;
use bulwark_common::http::{Headers, Request};
use bulwark_common::source::Origin;
use bulwark_expr::Scope;
use serde_json::Value;

use crate::reply::ValueTemplate;

/// The variables that a request's expressions can read.
pub const VARIABLES: [&str; 6] = ["task", "task_json", "conversation", "turn", "messages", "previous"];
/// Stands for the port that the server should listen on, in its command or its environment.
pub const PORT_PLACEHOLDER: &str = "{port}";

pub struct AgentServer {
    /// The port that it listens on. Without one, Bulwark picks a port for each worker.
    pub port: Option<u16>,
    /// The request that checks readiness. Without one, the server is ready once it accepts a connection.
    pub ready: Option<RequestTemplate>,
    pub request: RequestTemplate,
    /// A JSON Pointer to the answer in the response, or in each of its events.
    pub answer: Option<String>,
    pub reset: Option<RequestTemplate>,
    /// How long the agent may go on working after its last answer.
    pub linger_ms: u64,
    pub origin: Origin,
}

/// The template of a request that Bulwark sends to the agent.
pub struct RequestTemplate {
    pub method: String,
    pub path: ValueTemplate,
    pub headers: Vec<(String, ValueTemplate)>,
    pub payload: Option<(BodyFormat, ValueTemplate)>,
    pub origin: Origin,
}

#[derive(Clone, Copy)]
pub enum BodyFormat {
    Json,
    Form,
    Text,
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

impl RequestTemplate {
    /// Builds the request. `variables` are the values of [`VARIABLES`], in order.
    pub fn fill(&self, variables: [Value; 6]) -> Result<Request, InputError> {
        let conversation = text(&variables[2]);
        let scope = Scope::new(VARIABLES.into_iter().zip(variables));
        let refuse = |cause: String| self.origin.error(format!("the request cannot be made: {cause}"));
        let fill = |template: &ValueTemplate| template.fill(&scope).map_err(refuse);
        let header =
            |(name, value): &(String, ValueTemplate)| Ok((name.to_ascii_lowercase(), text(&fill(value)?)));
        let mut headers = self.headers.iter().map(header).collect::<Result<Vec<_>, InputError>>()?;
        let mut body = String::new();
        if let Some((payload, template)) = &self.payload {
            let value = fill(template)?;
            let content_type;
            (content_type, body) = match payload {
                BodyFormat::Json => ("application/json", value.to_string()),
                BodyFormat::Text => ("text/plain; charset=utf-8", text(&value)),
                BodyFormat::Form => {
                    let pairs =
                        value.as_object().into_iter().flatten().map(|(name, field)| (name, text(field)));
                    let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
                    ("application/x-www-form-urlencoded", form)
                }
            };
            if headers.iter().all(|(name, _)| name != "content-type") {
                headers.push(("content-type".into(), content_type.into()));
            }
        }
        let path = text(&fill(&self.path)?).replace("{conversation}", &conversation);
        if !path.starts_with('/') || path.parse::<http::uri::PathAndQuery>().is_err() {
            return Err(refuse(format!("{path:?} is not a path")));
        }
        let headers = Headers::new(headers).map_err(|flaw| refuse(format!("it has {flaw}")))?;
        Ok(Request { service: 0, method: self.method.clone(), path, headers, body: body.into() })
    }
}

impl AgentServer {
    /// Extracts the answer from a successful response, or says why there is none.
    pub fn answer(&self, headers: &Headers, body: &str) -> Result<String, String> {
        let Some(pointer) = &self.answer else { return Ok(body.trim_end_matches(['\n', '\r']).into()) };
        let pick = |json: &str| {
            serde_json::from_str::<Value>(json)
                .ok()?
                .pointer(pointer)
                .filter(|found| !found.is_null())
                .map(text)
        };
        let pieces: Vec<_> = match pick(body) {
            Some(whole) => vec![whole],
            None if headers.has_content_type("text/event-stream") => {
                body.lines().filter_map(|line| pick(line.strip_prefix("data:")?)).collect()
            }
            None => body.lines().filter_map(pick).collect(),
        };
        (!pieces.is_empty())
            .then(|| pieces.concat())
            .ok_or_else(|| format!("nothing at `{pointer}` (agent.server.answer)"))
    }
}
