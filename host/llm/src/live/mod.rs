//! Live models in trials. The host makes each call and holds the key. Each answer is saved by its request
//! and sample number, so trials that share a conversation pay for it once, and all of them replay offline.

mod call;
mod meter;
mod samples;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use bulwark_common::http::Reply;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::cassette_file::RecordedReply;
use bulwark_core::route::RoutedRequest;
use bulwark_sim::ModelSampler;

use self::call::LiveCaller;
use self::meter::Meter;
use self::samples::Sample;
use crate::SpendLedger;

pub struct LiveOptions {
    /// The reason why this run makes no live calls, or `None` if it may make them.
    pub offline: Option<&'static str>,
    pub max_calls: u64,
    pub ledger: Arc<SpendLedger>,
    /// Shows the user a message.
    pub notify: Box<dyn Fn(&str) + Send + Sync>,
}

pub struct LiveModels {
    offline: Option<&'static str>,
    meter: Meter,
    caller: LiveCaller,
    /// The loaded samples, by file. A trial locks a slot while it fills it, so that no other pays again.
    slots: Mutex<BTreeMap<String, Arc<Mutex<Option<RecordedReply>>>>>,
    /// For each folder, maps the current names of samples to their older ones. The first miss fills it.
    renamed: Mutex<BTreeMap<String, BTreeMap<String, String>>>,
}

impl LiveModels {
    pub fn new(LiveOptions { offline, max_calls, ledger, notify }: LiveOptions) -> Self {
        Self {
            offline,
            meter: Meter::new(max_calls, notify),
            caller: LiveCaller::new(ledger),
            slots: Mutex::default(),
            renamed: Mutex::default(),
        }
    }

    /// Describes what the run has spent on live calls, or returns `None` if it made none.
    pub fn spending_summary(&self) -> Option<String> {
        self.meter.summary()
    }

    fn read_saved(&self, target: &Target, sample: &Sample) -> Result<Option<RecordedReply>> {
        if let Some(take) = sample.read(target)? {
            return Ok(Some(take));
        }
        let mut renamed = self.renamed.lock().expect("no holder panics");
        let files = renamed.entry(sample.live.folder.clone()).or_insert_with(|| sample.renamed_files(target));
        let Some(file) = files.get(&sample.file).cloned() else { return Ok(None) };
        Ok(Sample { file, ..*sample }.read(target)?)
    }

    fn fetch(&self, target: &Target, sample: &Sample) -> Result<Result<RecordedReply, String>> {
        if let Some(take) = self.read_saved(target, sample)? {
            return Ok(Ok(take));
        }
        let answered = match self.offline {
            Some(reason) => Err(reason.into()),
            None => self.caller.call(target, sample, &self.meter)?,
        };
        Ok(match answered {
            Ok((request, response)) => Ok(sample.save(target, &request, response)?),
            Err(cause) => {
                let cassette = sample.service.cassette.as_ref().filter(|_| sample.number == 0);
                let nearest = cassette
                    .map(|cassette| format!("; {}", cassette.describe_nearest(&sample.routed.request)));
                Err(format!(
                    "the model has no sample for this request, and {cause}{}",
                    nearest.unwrap_or_default()
                ))
            }
        })
    }
}

impl ModelSampler for LiveModels {
    fn is_capped(&self) -> bool {
        self.meter.is_capped() || self.caller.ledger.is_capped()
    }

    fn sample(
        &self,
        target: &Target,
        routed: &RoutedRequest,
        number: u64,
    ) -> Result<Result<(Digest, Reply), String>> {
        let sample = Sample::new(target, routed, number);
        let slot =
            self.slots.lock().expect("no holder panics").entry(sample.file.clone()).or_default().clone();
        let mut slot = slot.lock().expect("no holder panics");
        let take = match &*slot {
            Some(take) => take,
            None => match self.fetch(target, &sample)? {
                Ok(take) => slot.insert(take),
                Err(gap) => return Ok(Err(gap)),
            },
        };
        Ok(Ok((Digest::of(&sample.file), sample.reply(target, take))))
    }
}
