//! Reads and writes samples. A sample is a cassette of one model call, in the target's folder.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bulwark_common::InputError;
use bulwark_common::atomic::WriteOptions;
use bulwark_common::files::Files;
use bulwark_common::http::{Reply, Request, TimedResponse};
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::cassette_file::{CassetteCall, CassetteFile, RecordedReply};
use bulwark_core::live::LiveModelConfig;
use bulwark_core::route::RoutedRequest;
use bulwark_core::target::{Endpoint, Service};
use bulwark_redact::{Scrubber, marked_stand_ins_in};

const ABOUT: &str = "One sample of a live model, scrubbed.";

/// One numbered sample of the answers to a request, and the file that holds it once it is saved.
pub struct SampleFile<'a> {
    pub target: &'a Target,
    pub endpoint: &'a Endpoint,
    pub service: &'a Service,
    pub live: &'a LiveModelConfig,
    pub routed: &'a RoutedRequest,
    pub number: u64,
    pub file: String,
    files: &'a Files,
}

/// Returns the hash that names a request's sample files. It differs if the stand-ins differ.
fn request_key(service: &Service, request: &Request) -> String {
    let marked = marked_stand_ins_in(&service.matcher.exact_key(request));
    Digest::of(service.matcher.loose_key(request) + &String::from_iter(marked)).to_string()
}

impl<'a> SampleFile<'a> {
    pub fn new(target: &'a Target, routed: &'a RoutedRequest, number: u64) -> Self {
        let service = &target.services[routed.service];
        let live = service.live.as_ref().expect("only a live service is sampled");
        let file = format!("{}/{}-{number}.json", live.folder, request_key(service, &routed.request));
        let files = live.substitute.as_ref().map_or(&target.files, |(_, store)| store);
        Self {
            target,
            endpoint: &target.endpoints[routed.endpoint],
            service,
            live,
            routed,
            number,
            file,
            files,
        }
    }

    /// Finds the saved samples whose request now has another key, and maps each new file name to the old one.
    /// Keys change when a release redacts more than an earlier one did, or when a `mask` is added.
    pub fn renamed_files(&self) -> BTreeMap<String, String> {
        let todays_key = |file: &str| {
            let request = CassetteFile::read(self.files, file).ok()?.calls.first()?.request().ok()?;
            Some(request_key(self.service, &request))
        };
        let mut keys = BTreeMap::new();
        let rename = |file: String| {
            let (start, end) = file.rsplit_once('-')?;
            let key = keys.entry(start.to_owned()).or_insert_with(|| todays_key(&file)).as_ref()?;
            Some((format!("{}/{key}-{end}", self.live.folder), file)).filter(|(today, file)| today != file)
        };
        self.files.list(&self.live.folder).into_iter().filter_map(rename).collect()
    }

    /// Reads the sample from `file`, which is its own or the one that held it under an older name.
    pub fn read(&self, file: &str) -> Result<Option<RecordedReply>, InputError> {
        if self.files.list(file).is_empty() {
            return Ok(None);
        }
        let calls = CassetteFile::read(self.files, file)?.calls;
        let call = calls.first().ok_or_else(|| InputError::new("it has no call"));
        call.and_then(CassetteCall::recorded_reply).map(Some).map_err(|error| {
            InputError::new(format!("{}: {error}", self.files.display(file)))
                .hint("delete it, and the model is asked again")
        })
    }

    /// Redacts and saves an answer, then reads it back so that replays match. `sent` includes the API key.
    pub fn save(&self, sent: &Request, response: TimedResponse) -> Result<RecordedReply> {
        let mut scrubber = Scrubber::for_request(&self.routed.request);
        // Redact the request first, so that it gets the same stand-ins that `reply` computes later.
        let request = scrubber.request(&self.routed.request);
        scrubber.learn_request(sent);
        let body = scrubber.model_answer(&response.head.headers, &response.body).into();
        let response = TimedResponse { head: scrubber.head(&response.head), body, ..response };
        let text = CassetteFile::serialise(ABOUT, vec![CassetteCall::new(&request, &response)]);
        let folder = self.files.folder().context("a built-in target cannot keep samples")?;
        // If another run saved this sample meanwhile, keep that one, since its trials have used it.
        WriteOptions { keep_existing: true, ..WriteOptions::default() }
            .write_below(folder, &self.file, text)
            .map_err(|error| {
                InputError::new(format!("cannot write {}: {error}", self.files.display(&self.file)))
            })?;
        self.read(&self.file)?.with_context(|| format!("{} was removed as soon as it was written", self.file))
    }

    /// Builds the agent's reply, and restores the redacted values that the model quoted from the request.
    pub fn reply(&self, recorded: &RecordedReply) -> Reply {
        let request = &self.routed.request;
        let scrubber = Scrubber::for_request(request);
        scrubber.request(request);
        let mut reply = recorded.reply_to(request, self.endpoint.latency_ms);
        for (_, chunk) in &mut reply.chunks {
            if let Ok(text) = str::from_utf8(chunk) {
                *chunk = scrubber.restore_originals(text).into();
            }
        }
        reply
    }
}
