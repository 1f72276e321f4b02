//! Reads a run's trace back from neatlogs.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_publish::neatlogs;
use bulwark_report::otel::Readback;
use bulwark_store::Store;

use crate::targets;

pub struct TraceSource {
    /// `None` means the trace of the target's latest run.
    pub id: Option<String>,
    /// How long to wait for neatlogs to finish it.
    pub wait: Duration,
}

impl TraceSource {
    /// Fetches the trace. `target_name` is called only if the source has no id.
    pub(crate) fn fetch(self, out: &Path, target_name: impl FnOnce() -> Result<String>) -> Result<Readback> {
        let latest = || -> Result<_> {
            let name = target_name()?;
            let none = InputError::new(format!("no run of `{name}` in {} has sent a trace", out.display()));
            let id = Store::open(out).and_then(|store| store.latest_trace(&name));
            Ok(id.ok_or(none.hint("name one with `--trace ID`"))?)
        };
        let id = self.id.map_or_else(latest, Ok)?;
        let spans = neatlogs::fetch_span_attributes(&id, self.wait)?;
        Ok(Readback::of(id, &spans))
    }

    pub fn read(self, out: &Path, target: &Path) -> Result<Readback> {
        self.fetch(out, || Ok(targets::load(&targets::find(target)?)?.name))
    }
}
