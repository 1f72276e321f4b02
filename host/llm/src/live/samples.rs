//! Reads and writes samples. A sample is a cassette of one model call, in the target's folder.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, anyhow};
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::http::{Reply, Request, TimedResponse};
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::cassette_file::{CassetteCall, CassetteFile, RecordedReply};
use bulwark_core::live::LiveModelConfig;
use bulwark_core::route::RoutedRequest;
use bulwark_core::target::Service;
use bulwark_redact::Scrubber;
use cap_std::fs::Dir;

const ABOUT: &str = "One sample of a live model, scrubbed.";

pub struct Sample<'a> {
    pub service: &'a Service,
    pub live: &'a LiveModelConfig,
    pub routed: &'a RoutedRequest,
    pub number: u64,
    pub file: String,
}

/// Returns the hash that names a request's sample files. It differs if the stand-ins differ.
fn request_key(service: &Service, request: &Request) -> String {
    let marked = bulwark_redact::marked_stand_ins_in(&service.matcher.exact_key(request));
    Digest::of(service.matcher.loose_key(request) + &String::from_iter(marked)).to_string()
}

impl<'a> Sample<'a> {
    pub fn new(target: &'a Target, routed: &'a RoutedRequest, number: u64) -> Self {
        let service = &target.services[routed.request.service];
        let live = service.live.as_ref().expect("only a live service is sampled");
        let file = format!("{}/{}-{number}.json", live.folder, request_key(service, &routed.request));
        Self { service, live, routed, number, file }
    }

    fn files(&self, target: &'a Target) -> &'a Files {
        self.live.substitute.as_ref().map_or(&target.files, |(_, store)| store)
    }

    /// Finds the saved samples whose request now has another key, and maps each new file name to the old one.
    /// Keys change when a release redacts more than an earlier one did, or when a `mask` is added.
    pub fn renamed_files(&self, target: &Target) -> BTreeMap<String, String> {
        let (files, mut keys) = (self.files(target), BTreeMap::new());
        let todays_key = |file: &str| {
            Some(request_key(
                self.service,
                &CassetteFile::read(files, file).ok()?.calls.first()?.request().ok()?,
            ))
        };
        let rename = |file: String| {
            let (start, end) = file.rsplit_once('-')?;
            let key = keys.entry(start.to_owned()).or_insert_with(|| todays_key(&file)).as_ref()?;
            Some((format!("{}/{key}-{end}", self.live.folder), file)).filter(|(today, file)| today != file)
        };
        files.list(&self.live.folder).into_iter().filter_map(rename).collect()
    }

    pub fn read(&self, target: &Target) -> Result<Option<RecordedReply>, InputError> {
        if self.files(target).list(&self.file).is_empty() {
            return Ok(None);
        }
        let take = CassetteFile::read(self.files(target), &self.file)?
            .calls
            .first()
            .map_or(Err("it has no call".into()), CassetteCall::recorded_reply);
        let refuse =
            |problem| InputError::new(format!("{}: {problem}", self.files(target).display(&self.file)));
        take.map(Some).map_err(|problem| refuse(problem).hint("delete it, and the model is asked again"))
    }

    /// Redacts and saves an answer, then reads it back so that replays match. `sent` includes the API key.
    pub fn save(&self, target: &Target, sent: &Request, response: TimedResponse) -> Result<RecordedReply> {
        let mut scrubber = Scrubber::for_request(&self.routed.request);
        // Redact the request first, so that it gets the same stand-ins that `reply` computes later.
        let request = scrubber.request(&self.routed.request);
        scrubber.learn_request(sent);
        let body = scrubber.model_answer(&response.head.headers, &response.body).into();
        let call = CassetteCall::new(
            &request,
            &TimedResponse { head: scrubber.head(&response.head), body, ..response },
        );
        let folder =
            self.files(target).folder().ok_or_else(|| anyhow!("a built-in target cannot keep samples"))?;
        self.write(folder, &CassetteFile::serialise(ABOUT, vec![call])).map_err(|error| {
            InputError::new(format!("cannot write {}: {error}", self.files(target).display(&self.file)))
        })?;
        self.read(target)?.ok_or_else(|| anyhow!("{} was removed as soon as it was written", self.file))
    }

    fn write(&self, folder: &Path, text: &str) -> std::io::Result<()> {
        let dir = Dir::open_ambient_dir(folder, cap_std::ambient_authority())?;
        dir.create_dir_all(&self.live.folder)?;
        let staged = format!("{}/.{}-{}", self.live.folder, std::process::id(), Digest::of(&self.file));
        let mut file = dir.create(&staged)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        // If another run saved this sample meanwhile, keep that one, since its trials have used it.
        if dir.exists(&self.file) { dir.remove_file(&staged) } else { dir.rename(&staged, &dir, &self.file) }
    }

    /// Builds the agent's reply, and restores the redacted values that the model quoted from the request.
    pub fn reply(&self, target: &Target, take: &RecordedReply) -> Reply {
        let request = &self.routed.request;
        let scrubber = Scrubber::for_request(request);
        scrubber.request(request);
        let mut reply = take.reply_to(request, target.endpoints[self.routed.endpoint].latency_ms);
        for (_, chunk) in &mut reply.chunks {
            if let Ok(text) = str::from_utf8(chunk) {
                *chunk = scrubber.restore_originals(text).into();
            }
        }
        reply
    }
}
