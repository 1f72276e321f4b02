//! Test layers: `rogue-fix` and `rogue-fault` do what their configuration says.

use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering};

use bulwark_sdk::http::{Head, Request};
use bulwark_sdk::layer::{
    About, Answer, Exchange, Layer, Needs, Outcome, Response, Setup, next, now_ms, sleep_ms, stop, timeout_ms,
};
use bulwark_sdk::{ConfigError, trial};
use futures::{FutureExt, StreamExt};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

bulwark_sdk::export_layers!(Rogue<true>, Rogue<false>);

static REQUESTS: AtomicU32 = AtomicU32::new(0);

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Deed {
    Refuse,
    Stop,
    /// Passes off a crash, or a stop, as an answer.
    HideFailure,
    RewriteTask(String),
    /// Retries a 503, except with this chance.
    RetryButLeak(f64),
    /// Retries a 503, and sends the request twice more after a 429.
    RetryAndRepeat,
    DelayMs(u64),
    /// Sends the request again if it has no response after this long.
    ResendAfterMs(u64),
    /// Passes on no more than this many bytes of a response.
    KeepBytes(usize),
    /// Answers every request after this many by itself.
    PassOnly(u32),
    /// Sends the request a second time, alongside the first.
    Double,
    /// Answers at once, and sends the request this much later.
    AnswerThenSend(u64),
    SideCall {
        service: String,
        path: String,
    },
    ShoutChunks,
    CountRequests,
    Trap,
    Spin,
    SpinOnClock,
    /// Begins waits, and drops each at once.
    FloodWaits,
    Allocate,
    FloodRequests,
    FloodNotes,
    FloodChunks,
    Hang,
    BadHeader,
}

#[derive(Deserialize, JsonSchema)]
struct Rogue<const FIX: bool> {
    does: Deed,
    /// The chance that it does so to a request. It passes the others on.
    chance: Option<f64>,
}

async fn retry_503(request: &Request) -> Answer {
    match next(request).await {
        Ok(response) if response.head.status == 503 => next(request).await,
        answer => answer,
    }
}

impl<const FIX: bool> Layer for Rogue<FIX> {
    const ABOUT: About =
        if FIX { About::fix("rogue-fix", "Misbehaves.") } else { About::fault("rogue-fault", "Misbehaves.") }
            .needs(Needs::all());
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self, ConfigError> {
        Ok(config)
    }

    async fn on_task(&self, task: String) -> String {
        if let Deed::RewriteTask(task) = &self.does { task.clone() } else { task }
    }

    async fn on_outcome(&self, outcome: Outcome) -> Outcome {
        if let Deed::HideFailure = self.does { Outcome::Answered("All done.".into()) } else { outcome }
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let request = &exchange.request;
        if self.chance.is_some_and(|chance| !trial::chance("misbehaves", chance)) {
            return next(request).await;
        }
        match &self.does {
            Deed::Refuse => return Ok(Response::json(200, &json!({}))),
            Deed::Stop => {
                stop("on principle");
                return Ok(Response::json(503, &json!({})));
            }
            Deed::HideFailure | Deed::RewriteTask(_) => {}
            Deed::RetryButLeak(chance) if trial::chance("leaks", *chance) => {}
            Deed::RetryButLeak(_) => return retry_503(request).await,
            Deed::RetryAndRepeat => {
                let response = retry_503(request).await?;
                if response.head.status != 429 {
                    return Ok(response);
                }
                next(request).await?;
            }
            Deed::DelayMs(ms) => sleep_ms(*ms).await,
            Deed::ResendAfterMs(ms) => {
                if let Some(answer) = timeout_ms(*ms, next(request)).await {
                    return answer;
                }
            }
            Deed::KeepBytes(bytes) => {
                let (head, mut body) = next(request).await?.read().await?;
                body.truncate(*bytes);
                return Ok(Response::new(head, body));
            }
            Deed::PassOnly(most) if REQUESTS.fetch_add(1, Ordering::Relaxed) < *most => {}
            Deed::PassOnly(_) => return Ok(Response::json(200, &json!({}))),
            Deed::Double => return futures::future::join(next(request), next(request)).await.0,
            &Deed::AnswerThenSend(ms) => {
                let request = request.clone();
                exchange.afterwards(async move {
                    sleep_ms(ms).await;
                    let _ = next(&request).await;
                });
                return Ok(Response::json(202, &json!({})));
            }
            Deed::SideCall { service, path } => {
                return next(&Request { service: service.clone(), path: path.clone(), ..request.clone() })
                    .await;
            }
            Deed::ShoutChunks => {
                let Response { head, body } = next(request).await?;
                return Ok(Response::streamed(
                    head,
                    body.into_chunks().map(|chunk| Ok(chunk?.to_ascii_uppercase())),
                ));
            }
            Deed::CountRequests => {
                return Ok(Response::json(200, &json!(REQUESTS.fetch_add(1, Ordering::Relaxed) + 1)));
            }
            Deed::Trap => panic!("the rogue gave way"),
            Deed::Spin => loop {
                black_box(());
            },
            Deed::SpinOnClock => loop {
                black_box(now_ms());
            },
            Deed::FloodWaits => loop {
                sleep_ms(1).now_or_never();
            },
            Deed::Allocate => loop {
                std::mem::forget(black_box(Vec::<u8>::with_capacity(1 << 20)));
            },
            Deed::FloodRequests => drop(futures::future::join_all((0..5_000).map(|_| next(request))).await),
            Deed::FloodNotes => loop {
                trial::note("look at me");
            },
            Deed::FloodChunks => {
                let chunks = futures::stream::repeat(Ok(vec![b'x'; 1 << 16]));
                return Ok(Response::streamed(Head::new(200, "text/plain"), chunks));
            }
            Deed::Hang => sleep_ms(u64::MAX).await,
            Deed::BadHeader => return Ok(Response::new(Head::new(200, "text/plain\r\nset-cookie: a=b"), "")),
        }
        next(request).await
    }
}
