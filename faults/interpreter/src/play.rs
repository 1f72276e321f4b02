//! Runs a list of steps against one request.

use bulwark_sdk::http::{Head, Request};
use bulwark_sdk::layer::{Answer, Exchange, Failure, Response, acted, next, sleep_ms};
use bulwark_sdk::trial::note;
use futures::{StreamExt, stream};

use crate::step::Step;
use crate::{edit, sse};

/// Returns the answer, and whether any step had something to act on.
pub async fn play(mut steps: Vec<Step>, exchange: &Exchange) -> (Answer, bool) {
    if !steps.iter().any(Step::ends_request) {
        steps.insert(0, Step::Forward {});
    }
    let mut player = Player { exchange, request: exchange.request.clone(), response: None, struck: false };
    let answer = player.run(steps).await;
    (answer, player.struck)
}

struct Player<'a> {
    exchange: &'a Exchange,
    request: Request,
    response: Option<Response>,
    struck: bool,
}

impl Player<'_> {
    async fn run(&mut self, steps: Vec<Step>) -> Answer {
        for step in steps {
            match &step {
                Step::Forward {} => self.response = Some(next(&self.request).await?),
                Step::Delay { ms } => {
                    self.strike(&step);
                    sleep_ms(*ms).await;
                }
                Step::Disconnect {} => {
                    self.strike(&step);
                    return Err(Failure::Disconnected);
                }
                Step::Respond { status, headers, body, json } => {
                    self.strike(&step);
                    let (content_type, body) = match json {
                        Some(json) => ("application/json", json.to_string()),
                        None => ("text/plain; charset=utf-8", body.clone().unwrap_or_default()),
                    };
                    let mut head = Head::new(*status, content_type);
                    headers.iter().for_each(|(name, value)| head.set_header(name, value.to_string()));
                    self.response = Some(Response::new(head, body));
                }
                Step::SseInsert { after, .. } | Step::SseCut { after, .. } => self.splice(*after, step),
                _ => self.edit(&step).await?,
            }
        }
        Ok(self.response.take().expect("some step ended the request"))
    }

    fn strike(&mut self, step: &Step) {
        self.struck = true;
        let side = if self.response.is_some() { "after" } else { "before" };
        self.exchange.acted(&format!("{step}, {side} the backend"));
    }

    async fn edit(&mut self, step: &Step) -> Result<(), Failure> {
        let edited = match self.response.take() {
            None => edit::apply(step, &mut self.request.body),
            Some(response) => {
                let (head, mut body) = response.read().await?;
                let edited = edit::apply(step, &mut body);
                self.response = Some(Response::new(head, body));
                edited
            }
        };
        match edited {
            Ok(()) => self.strike(step),
            Err(reason) => note(&format!("could not {step}: {reason}")),
        }
        Ok(())
    }

    /// The fault is recorded only when the stream gets far enough for the step to bite.
    fn splice(&mut self, after: usize, step: Step) {
        let Response { head, body } = self.response.take().expect("stream steps follow a response");
        let endpoint = self.exchange.route.endpoint.clone();
        let chunks = sse::splice(body.into_chunks(), after, move |rest| {
            acted(Some(&endpoint), &step.to_string());
            match step {
                Step::SseInsert { frame, .. } => {
                    stream::iter([Ok(frame.into_bytes())]).chain(rest).boxed_local()
                }
                Step::SseCut { clean: true, .. } => stream::empty().boxed_local(),
                _ => stream::iter([Err(Failure::Disconnected)]).boxed_local(),
            }
        });
        self.struck |= after == 0 || head.is_event_stream();
        self.response = Some(Response::streamed(head, chunks));
    }
}
