//! Reads and writes samples. A sample is a cassette of one model call, in the target's folder.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, anyhow};
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::http::{Heard, Reply, Request};
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::live::Live;
use bulwark_core::route::Routed;
use bulwark_core::tape::{Call, Take, Tape};
use bulwark_core::target::Service;
use bulwark_redact::Scrubber;
use cap_std::fs::Dir;

const ABOUT: &str = "One sample of a live model, scrubbed.";

pub struct Sample<'a> {
    pub service: &'a Service,
    pub live: &'a Live,
    pub routed: &'a Routed,
    pub number: u64,
    pub file: String,
}

/// Returns the hash that names a request's sample files. It differs if the stand-ins differ.
fn key(service: &Service, request: &Request) -> String {
    let marked = bulwark_redact::marked_stand_ins_in(&service.matcher.exact(request));
    Digest::of(service.matcher.loose(request) + &String::from_iter(marked)).to_string()
}

impl<'a> Sample<'a> {
    pub fn new(target: &'a Target, routed: &'a Routed, number: u64) -> Self {
        let service = &target.services[routed.request.service];
        let live = service.live.as_ref().expect("only a live service is sampled");
        let file = format!("{}/{}-{number}.json", live.folder, key(service, &routed.request));
        Self { service, live, routed, number, file }
    }

    fn files(&self, target: &'a Target) -> &'a Files {
        self.live.swap.as_ref().map_or(&target.files, |(_, store)| store)
    }

    /// Finds the saved samples whose request now has another key, and maps each new file name to the old one.
    /// Keys change when a release redacts more than an earlier one did, or when a `mask` is added.
    pub fn renamed(&self, target: &Target) -> BTreeMap<String, String> {
        let (files, mut keys) = (self.files(target), BTreeMap::new());
        let todays_key = |file: &str| {
            Some(key(self.service, &Tape::read(files, file).ok()?.calls.first()?.request().ok()?))
        };
        let rename = |file: String| {
            let (start, end) = file.rsplit_once('-')?;
            let key = keys.entry(start.to_owned()).or_insert_with(|| todays_key(&file)).as_ref()?;
            Some((format!("{}/{key}-{end}", self.live.folder), file)).filter(|(today, file)| today != file)
        };
        files.list(&self.live.folder).into_iter().filter_map(rename).collect()
    }

    pub fn read(&self, target: &Target) -> Result<Option<Take>, InputError> {
        if self.files(target).list(&self.file).is_empty() {
            return Ok(None);
        }
        let take = Tape::read(self.files(target), &self.file)?
            .calls
            .first()
            .map_or(Err("it has no call".into()), Call::take);
        let refuse = |flaw| InputError::new(format!("{}: {flaw}", self.files(target).display(&self.file)));
        take.map(Some).map_err(|flaw| refuse(flaw).hint("delete it, and the model is asked again"))
    }

    /// Redacts and saves an answer, then reads it back so that replays match. `sent` includes the API key.
    pub fn keep(&self, target: &Target, sent: &Request, heard: Heard) -> Result<Take> {
        let mut scrubber = Scrubber::of(&self.routed.request);
        // Redact the request first, so that it gets the same stand-ins that `reply` computes later.
        let request = scrubber.request(&self.routed.request);
        scrubber.learn_request(sent);
        let body = scrubber.answer(&heard.head.headers, &heard.body).into();
        let call = Call::new(&request, &Heard { head: scrubber.head(&heard.head), body, ..heard });
        let folder =
            self.files(target).folder().ok_or_else(|| anyhow!("a built-in target cannot keep samples"))?;
        self.write(folder, &Tape::text(ABOUT, vec![call])).map_err(|error| {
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
    pub fn reply(&self, target: &Target, take: &Take) -> Reply {
        let request = &self.routed.request;
        let scrubber = Scrubber::of(request);
        scrubber.request(request);
        let mut reply = take.reply_to(request, target.endpoints[self.routed.endpoint].latency_ms);
        for (_, chunk) in &mut reply.chunks {
            if let Ok(text) = str::from_utf8(chunk) {
                *chunk = scrubber.restored(text).into();
            }
        }
        reply
    }
}
