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
use bulwark_core::route::Routed;
use bulwark_core::tape::Take;
use bulwark_sim::Models;

use self::call::Caller;
use self::meter::Meter;
use self::samples::Sample;
use crate::Ledger;

pub struct Policy {
    /// The reason why this run makes no live calls, or `None` if it may make them.
    pub offline: Option<&'static str>,
    pub max_calls: u64,
    pub ledger: Arc<Ledger>,
    /// Shows the user a message.
    pub tell: Box<dyn Fn(&str) + Send + Sync>,
}

pub struct LiveModels {
    offline: Option<&'static str>,
    meter: Meter,
    caller: Caller,
    /// The loaded samples, by file. A trial locks a slot while it fills it, so that no other pays again.
    slots: Mutex<BTreeMap<String, Arc<Mutex<Option<Take>>>>>,
    /// For each folder, maps the current names of samples to their older ones. The first miss fills it.
    renamed: Mutex<BTreeMap<String, BTreeMap<String, String>>>,
}

impl LiveModels {
    pub fn new(Policy { offline, max_calls, ledger, tell }: Policy) -> Self {
        Self {
            offline,
            meter: Meter::new(max_calls, tell),
            caller: Caller::new(ledger),
            slots: Mutex::default(),
            renamed: Mutex::default(),
        }
    }

    /// Describes what the run has spent on live calls, or returns `None` if it made none.
    pub fn spending(&self) -> Option<String> {
        self.meter.summary()
    }

    fn kept(&self, target: &Target, sample: &Sample) -> Result<Option<Take>> {
        if let Some(take) = sample.read(target)? {
            return Ok(Some(take));
        }
        let mut renamed = self.renamed.lock().expect("no holder panics");
        let files = renamed.entry(sample.live.folder.clone()).or_insert_with(|| sample.renamed(target));
        let Some(file) = files.get(&sample.file).cloned() else { return Ok(None) };
        Ok(Sample { file, ..*sample }.read(target)?)
    }

    fn fetch(&self, target: &Target, sample: &Sample) -> Result<Result<Take, String>> {
        if let Some(take) = self.kept(target, sample)? {
            return Ok(Ok(take));
        }
        let answered = match self.offline {
            Some(reason) => Err(reason.into()),
            None => self.caller.call(target, sample, &self.meter)?,
        };
        Ok(match answered {
            Ok((request, heard)) => Ok(sample.keep(target, &request, heard)?),
            Err(cause) => {
                let cassette = sample.service.cassette.as_ref().filter(|_| sample.number == 0);
                let nearest =
                    cassette.map(|cassette| format!("; {}", cassette.nearest(&sample.routed.request)));
                Err(format!(
                    "the model has no sample for this request, and {cause}{}",
                    nearest.unwrap_or_default()
                ))
            }
        })
    }
}

impl Models for LiveModels {
    fn is_capped(&self) -> bool {
        self.meter.is_capped() || self.caller.ledger.is_capped()
    }

    fn sample(
        &self,
        target: &Target,
        routed: &Routed,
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
