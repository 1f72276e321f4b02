//! Answers a trial's request from a saved sample, or else from a new call.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::cassette_file::RecordedReply;
use bulwark_core::route::RoutedRequest;
use bulwark_sim::{ModelSampler, Sample};
use parking_lot::Mutex;

use super::call::LiveCaller;
use super::meter::Meter;
use super::samples::SampleFile;
use crate::retry_policy::CallError;
use crate::spend_ledger::SpendLedger;

pub struct LiveOptions {
    /// The reason why this run makes no live calls, or `None` if it may make them.
    pub offline: Option<&'static str>,
    pub max_calls: u64,
    pub ledger: Arc<SpendLedger>,
    /// Shows the user a message.
    pub notify: Box<dyn Fn(&str) + Send + Sync>,
}

pub struct LiveModels {
    caller: LiveCaller,
    /// The loaded samples, by file. A trial locks a slot while it fills it, so that no other pays again.
    slots: Mutex<BTreeMap<String, Arc<Mutex<Option<RecordedReply>>>>>,
    /// For each folder, maps the current names of samples to their older ones. The first miss fills it.
    renamed: Mutex<BTreeMap<String, BTreeMap<String, String>>>,
}

impl LiveModels {
    pub fn new(LiveOptions { offline, max_calls, ledger, notify }: LiveOptions) -> Self {
        let caller = LiveCaller::new(offline, ledger, Meter::new(max_calls, notify));
        Self { caller, slots: Mutex::default(), renamed: Mutex::default() }
    }

    /// Describes what the run has spent on live calls, or returns `None` if it made none.
    pub fn spending_summary(&self) -> Option<String> {
        self.caller.meter.summary()
    }

    fn fetch(&self, sample: &SampleFile) -> Result<RecordedReply, CallError<anyhow::Error>> {
        if let Some(saved) = sample.read(&sample.file)? {
            return Ok(saved);
        }
        if let Some(file) = self.older_name(sample)
            && let Some(saved) = sample.read(&file)?
        {
            return Ok(saved);
        }
        let (request, response) = self.caller.call(sample)?;
        sample.save(&request, response).map_err(CallError::Fatal)
    }

    fn older_name(&self, sample: &SampleFile) -> Option<String> {
        let mut renamed = self.renamed.lock();
        let files = renamed.entry(sample.live.folder.clone()).or_insert_with(|| sample.renamed_files());
        files.get(&sample.file).cloned()
    }
}

fn describe_gap(sample: &SampleFile, cause: &str) -> String {
    let gap = format!("the model has no sample for this request, and {cause}");
    match sample.service.cassette.as_ref().filter(|_| sample.number == 0) {
        Some(cassette) => format!("{gap}; {}", cassette.describe_nearest(&sample.routed.request)),
        None => gap,
    }
}

impl ModelSampler for LiveModels {
    fn is_capped(&self) -> bool {
        self.caller.meter.is_capped() || self.caller.ledger.is_capped()
    }

    fn sample(&self, target: &Target, routed: &RoutedRequest, number: u64) -> Result<Sample> {
        let sample = SampleFile::new(target, routed, number);
        let slot = self.slots.lock().entry(sample.file.clone()).or_default().clone();
        let mut slot = slot.lock();
        let recorded = match &*slot {
            Some(recorded) => recorded,
            None => match self.fetch(&sample) {
                Ok(recorded) => slot.insert(recorded),
                Err(CallError::Unanswered { cause, .. }) => {
                    return Ok(Sample::Gap(describe_gap(&sample, &cause)));
                }
                Err(CallError::Fatal(error)) => return Err(error),
            },
        };
        Ok(Sample::Reply(Digest::of(&sample.file), sample.reply(recorded)))
    }
}
