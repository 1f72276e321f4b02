//! Makes one call to a live model, with the host's key in place of the agent's.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use anyhow::anyhow;
use bulwark_common::http::{Headers, Request, TimedResponse};
use bulwark_common::limits::{MAX_MODEL_TOKENS, MAX_NAME_CHARS};
use bulwark_common::text::excerpt;
use bulwark_common::{InputError, env};
use bulwark_core::route::strip_base;
use bulwark_http::client::HttpClient;
use bulwark_http::retry;
use bulwark_protocols::framing::read_events;
use bulwark_protocols::model::{self, Api};
use bulwark_redact::{Scrubber, is_secret_name, remember_secret};
use parking_lot::Mutex;

use super::aws::Credentials;
use super::meter::Meter;
use super::samples::SampleFile;
use crate::price::Price;
use crate::retry_policy::{CallError, EXCERPT_CHARS, REQUEST_ERRORS, is_retryable, retry_delay};
use crate::spend_ledger::{Account, SpendLedger};
use crate::transport::key_field;

const RETRIES: u32 = 2;
/// The output limit that is assumed for a request that sets none.
const ASSUMED_MAX_TOKENS: u64 = 32_768;
/// After this many requests in a row have failed, the model is not called again in this run.
const MAX_FAILURES: u32 = 3;

/// An unanswered call leaves a gap in one trial. A fatal error ends the run.
type Result<T> = std::result::Result<T, CallError<anyhow::Error>>;

pub struct LiveCaller {
    offline: Option<&'static str>,
    pub ledger: Arc<SpendLedger>,
    pub meter: Meter,
    client: OnceLock<anyhow::Result<HttpClient>>,
    /// For each service, the number of failures in a row and the cause of the first.
    failures: Mutex<BTreeMap<usize, (u32, String)>>,
}

fn gap(cause: impl Into<String>) -> CallError<anyhow::Error> {
    CallError::Unanswered { cause: cause.into(), wait: None }
}

/// Returns the request to send: with the host's key, below the live URL, and for any substitute model.
fn outgoing_request(SampleFile { service, endpoint, live, routed, .. }: &SampleFile) -> Result<Request> {
    let request = &routed.request;
    let key_header = live.key_header.as_deref();
    let mut headers = request.headers.fields().to_vec();
    // Drop the agent's idempotency key too, or the server could give two samples the same answer.
    headers.retain(|(name, _)| {
        !is_secret_name(name)
            && !name.contains("idempotency")
            && name != "x-amz-date"
            && Some(&**name) != key_header
    });
    if let Some(variable) = &live.key_env {
        let key = env::var(variable).ok_or_else(|| gap(format!("{variable} is not set")))?;
        remember_secret(&key);
        headers.push(key_field(key_header.unwrap_or(model::key_header(endpoint.api)), key));
    }
    let headers = Headers::new(headers)
        .map_err(|problem| InputError::new(format!("the model's key makes {problem}")))?;
    // A key in the query is the agent's stand-in, and the real one goes in a header.
    let (path, query) = request.path_and_query();
    let is_key =
        |pair: &str| pair.split_once('=').is_some_and(|(name, _)| name == "key" || is_secret_name(name));
    let kept = query.split('&').filter(|pair| live.key_env.is_none() || !is_key(pair));
    let path = [path, &kept.collect::<Vec<_>>().join("&")].join("?");
    let path = path.trim_end_matches('?');
    let path = strip_base(path, service.base_path()).unwrap_or(path);
    // `live.url` may be written with or without the base path that the agent's requests have.
    let path = strip_base(path, live.url.path().trim_end_matches('/')).unwrap_or(path).into();
    let mut sent = Request { path, headers, ..request.clone() };
    if let Some((model, _)) = &live.substitute
        && let Some(mut fields) = request.json().filter(|fields| fields.is_object())
    {
        fields["model"] = model.as_str().into();
        sent.body = fields.to_string().into();
        sent.path = endpoint
            .api
            .and_then(Api::model)
            .filter(|api| !api.path.is_empty())
            .map_or(sent.path, |api| api.path.into());
    }
    if let Some(region) = &live.aws_region {
        let signature = Credentials::from_env().map_err(gap)?.sign(&live.url, &sent, region);
        sent.headers = Headers::new([sent.headers.into_fields(), signature].concat())
            .map_err(|problem| InputError::new(format!("the AWS credentials make {problem}")))?;
    }
    Ok(sent)
}

/// Whether a body may be from a model. One that is not, such as a proxy's login page, must not be saved.
fn is_json_or_events(response: &TimedResponse) -> bool {
    response.text().trim_start().starts_with('{') || !read_events(&response.body).1.is_empty()
}

/// Returns the account that a request is charged to, and the most tokens that its answer can have.
fn account_and_token_limit(sample: &SampleFile, request: &Request) -> Result<(Account, u64)> {
    let fields = request.json().unwrap_or_default();
    let name = model::requested_model(&fields, request.path_and_query().0).unwrap_or(&sample.service.name);
    let name = excerpt(name, MAX_NAME_CHARS);
    let price =
        sample.live.price.map_or_else(|| Price::from_env(&[&name]), |rates| Ok(Price::known(rates)))?;
    let max_tokens = model::max_output_tokens(&fields, ASSUMED_MAX_TOKENS).min(MAX_MODEL_TOKENS);
    Ok((Account { role: "trial", model: name, price }, max_tokens))
}

impl LiveCaller {
    pub fn new(offline: Option<&'static str>, ledger: Arc<SpendLedger>, meter: Meter) -> Self {
        Self { offline, ledger, meter, client: OnceLock::new(), failures: Mutex::default() }
    }

    /// Calls the model. Returns the request as it was sent, and the answer.
    /// No connection, a 408, 409, 429 or 5xx is tried three times in all, and is then a gap.
    pub fn call(&self, sample: &SampleFile) -> Result<(Request, TimedResponse)> {
        if let Some(reason) = self.offline {
            return Err(gap(reason));
        }
        let (request, service) = (outgoing_request(sample)?, sample.routed.service);
        if let Some((MAX_FAILURES.., cause)) = self.failures.lock().get(&service) {
            return Err(gap(cause));
        }
        let answer =
            retry(RETRIES, |retries| self.send_once(sample, &request, retries), |error, _| error.wait());
        if let Err(CallError::Unanswered { cause, .. }) = &answer {
            self.failures.lock().entry(service).or_insert((0, cause.clone())).0 += 1;
        }
        let response = answer?;
        self.failures.lock().remove(&service);
        Ok((request, response))
    }

    fn send_once(&self, sample: &SampleFile, request: &Request, retries: u32) -> Result<TimedResponse> {
        let SampleFile { target, endpoint, service, live, .. } = sample;
        let client = self.client.get_or_init(HttpClient::new).as_ref();
        let client = client.map_err(|error| CallError::Fatal(anyhow!("{error:#}")))?;
        let (account, max_tokens) = account_and_token_limit(sample, request)?;
        self.meter.count_call(sample)?;
        let reservation = self.ledger.reserve(&account, &request.body, max_tokens);
        let reservation = reservation.inspect_err(|_| self.meter.uncount_call())?;
        let outcome = client.call(live.url.as_str().trim_end_matches('/'), request, target.limits.body_bytes);
        reservation.settle(&outcome);

        let origin = live.url.origin().ascii_serialization();
        let response = outcome.map_err(|error| {
            let cause = format!("{origin} cannot be reached: {error}");
            CallError::<anyhow::Error>::Unanswered { cause, wait: retry_delay(None, retries) }
        })?;
        let (status, is_success) = (response.head.status, response.head.is_success());
        if is_success && endpoint.api.is_some() && !is_json_or_events(&response) {
            return Err(gap(format!("{origin} answered {status} with neither JSON nor events")));
        }
        if is_success || REQUEST_ERRORS.contains(&status) {
            self.meter.record_usage(live, request, &response);
            return Ok(response);
        }
        let body = Scrubber::for_request(request).text(&response.text());
        let cause = format!("{origin} answered {status} {}", excerpt(&body, EXCERPT_CHARS));
        if is_retryable(&response) {
            return Err(CallError::Unanswered { cause, wait: retry_delay(Some(&response), retries) });
        }
        let place = target.manifest.at("/services").key(&service.name).key("live");
        let error = place.error(format!("the live model refuses the call: {cause}"));
        Err(error.hint("check `url`, `key_header` and the key in `key_env`, or use `--offline`").into())
    }
}
