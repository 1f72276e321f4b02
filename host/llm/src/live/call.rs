//! Makes one call to a live model, with the host's key in place of the agent's.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Result, anyhow};
use bulwark_common::InputError;
use bulwark_common::http::{Headers, Request, TimedResponse};
use bulwark_common::limits::{MAX_MODEL_TOKENS, MAX_NAME_CHARS};
use bulwark_common::text::{clip, one_line};
use bulwark_core::route::strip_base;
use bulwark_core::target::Api;
use bulwark_core::{Target, usage};
use bulwark_http::client::HttpClient;
use bulwark_redact::{Scrubber, is_secret_name, remember_secret};

use super::meter::Meter;
use super::samples::Sample;
use crate::spend_ledger::Account;
use crate::{Price, SpendLedger, retry};

const RETRIES: u32 = 2;
/// The output limit that is assumed for a request that sets none.
const ASSUMED_MAX_TOKENS: u64 = 32_768;
/// After this many requests in a row have failed, the model is not called again in this run.
const MAX_FAILURES: u32 = 3;
/// Error statuses that are saved as samples, since the same request would get them in production too.
const SAVED_ERROR_STATUSES: [u16; 3] = [400, 413, 422];
const EXCERPT_CHARS: usize = 200;

pub struct LiveCaller {
    pub ledger: Arc<SpendLedger>,
    upstream: OnceLock<Result<HttpClient>>,
    /// For each service, the number of failures in a row and the cause of the first.
    failures: Mutex<BTreeMap<usize, (u32, String)>>,
}

/// Puts the host's key on the request. The inner error completes "the model has no sample, and …".
fn authorised_request(
    target: &Target,
    Sample { service, live, routed, .. }: &Sample,
) -> Result<Result<Request, String>> {
    let request = &routed.request;
    // Drop the agent's idempotency key too, or the server could give two samples the same answer.
    let is_passed_on = |name: &str| {
        !is_secret_name(name) && !name.contains("idempotency") && Some(name) != live.key_header.as_deref()
    };
    let mut headers: Vec<_> =
        request.headers.fields().iter().filter(|(name, _)| is_passed_on(name)).cloned().collect();
    if let Some(variable) = &live.key_env {
        let key = std::env::var(variable).unwrap_or_default().trim().to_owned();
        if key.is_empty() {
            return Ok(Err(format!("{variable} is not set")));
        }
        remember_secret(&key);
        let is_messages = target.endpoints[routed.endpoint].api == Some(Api::Messages);
        headers.push(
            match live.key_header.as_deref().unwrap_or(if is_messages {
                "x-api-key"
            } else {
                "authorization"
            }) {
                "authorization" => ("authorization".into(), format!("Bearer {key}")),
                name => (name.into(), key),
            },
        );
    }
    let headers = Headers::new(headers)
        .map_err(|problem| InputError::new(format!("the model's key makes {problem}")))?;
    let path = strip_base(&request.path, service.base_path()).unwrap_or(&request.path);
    // `live.url` may be written with or without the base path that the agent's requests have.
    let path = strip_base(path, live.url.path().trim_end_matches('/')).unwrap_or(path).into();
    let mut sent = Request { path, headers, ..request.clone() };
    if let Some(((model, _), mut fields)) =
        live.substitute.as_ref().zip(request.json().filter(|fields| fields.is_object()))
    {
        fields["model"] = model.as_str().into();
        sent.body = fields.to_string().into();
        sent.path = match target.endpoints[routed.endpoint].api {
            Some(Api::ChatCompletions) => "/chat/completions".into(),
            Some(Api::Responses) => "/responses".into(),
            Some(Api::Messages) => "/messages".into(),
            _ => sent.path,
        };
    }
    Ok(Ok(sent))
}

/// Whether a successful response is not from a model, such as a proxy's login page. It must not be saved.
fn is_not_a_completion(api: Option<Api>, response: &TimedResponse) -> bool {
    let body = String::from_utf8_lossy(&response.body);
    let is_json_or_events =
        body.trim_start().starts_with('{') || body.lines().any(|line| line.starts_with("data:"));
    api.is_some() && response.head.is_success() && !is_json_or_events
}

/// Returns the account that a request is charged to, and the most tokens that its answer can have.
fn account_and_token_limit(sample: &Sample, request: &Request) -> Result<(Account, u64), InputError> {
    let fields = request.json().unwrap_or_default();
    // Gemini has the model's name in the path.
    let in_path =
        request.path_and_query().0.rsplit_once("/models/").and_then(|(_, rest)| rest.split(':').next());
    let model =
        clip(&one_line(fields["model"].as_str().or(in_path).unwrap_or(&sample.service.name)), MAX_NAME_CHARS);
    let price =
        sample.live.price.map_or_else(|| Price::from_env(&[&model]), |price| Ok(Price::known(price)))?;
    Ok((
        Account { role: "trial", model, price },
        usage::max_output_tokens(&fields, ASSUMED_MAX_TOKENS).min(MAX_MODEL_TOKENS),
    ))
}

impl LiveCaller {
    pub fn new(ledger: Arc<SpendLedger>) -> Self {
        Self { ledger, upstream: OnceLock::new(), failures: Mutex::default() }
    }

    /// Calls the model. Returns the request as sent and the answer. The inner error is the cause of a gap.
    pub fn call(
        &self,
        target: &Target,
        sample: &Sample,
        meter: &Meter,
    ) -> Result<Result<(Request, TimedResponse), String>> {
        let request = match authorised_request(target, sample)? {
            Ok(request) => request,
            Err(cause) => return Ok(Err(cause)),
        };
        let failures = || self.failures.lock().expect("no holder panics");
        if let Some((MAX_FAILURES.., cause)) = failures().get(&request.service) {
            return Ok(Err(cause.clone()));
        }
        let answered = self.send_with_retries(target, sample, &request, meter)?;
        match &answered {
            Ok(_) => drop(failures().remove(&request.service)),
            Err(cause) => drop(
                failures()
                    .entry(request.service)
                    .and_modify(|(count, _)| *count += 1)
                    .or_insert((1, cause.clone())),
            ),
        }
        Ok(answered.map(|response| (request, response)))
    }

    fn send_with_retries(
        &self,
        target: &Target,
        sample: &Sample,
        request: &Request,
        meter: &Meter,
    ) -> Result<Result<TimedResponse, String>> {
        let upstream =
            self.upstream.get_or_init(HttpClient::new).as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let (base, origin) =
            (sample.live.url.as_str().trim_end_matches('/'), sample.live.url.origin().ascii_serialization());
        let ((account, max_tokens), mut retries) = (account_and_token_limit(sample, request)?, 0);
        loop {
            meter.count_call(sample)?;
            let reservation = self
                .ledger
                .reserve(&account, &request.body, max_tokens)
                .inspect_err(|_| meter.uncount_call())?;
            let outcome = upstream.call(base, request, target.limits.body_bytes);
            reservation.settle(&outcome);
            let (cause, wait) = match outcome {
                Err(transport_error) => (
                    format!("{origin} cannot be reached: {transport_error}"),
                    retry::retry_delay(None, retries),
                ),
                Ok(response)
                    if is_not_a_completion(target.endpoints[sample.routed.endpoint].api, &response) =>
                {
                    (format!("{origin} answered {} with neither JSON nor events", response.head.status), None)
                }
                Ok(response)
                    if response.head.is_success() || SAVED_ERROR_STATUSES.contains(&response.head.status) =>
                {
                    meter.record_usage(sample.live, request, &response);
                    return Ok(Ok(response));
                }
                Ok(response) => {
                    let redacted_body =
                        Scrubber::for_request(request).text(&String::from_utf8_lossy(&response.body));
                    let cause = format!(
                        "{origin} answered {} {}",
                        response.head.status,
                        clip(&one_line(&redacted_body), EXCERPT_CHARS)
                    );
                    if !retry::is_retryable(&response) {
                        let place = target.manifest.at("/services").key(&sample.service.name).key("live");
                        let error = place.error(format!("the live model refuses the call: {cause}"));
                        return Err(error
                            .hint("check `url`, `key_header` and the key in `key_env`, or use `--offline`")
                            .into());
                    }
                    (cause, retry::retry_delay(Some(&response), retries))
                }
            };
            let Some(wait) = wait.filter(|_| retries < RETRIES) else { return Ok(Err(cause)) };
            std::thread::sleep(wait);
            retries += 1;
        }
    }
}
