//! The history that later runs look up: the verdicts of gates, and the ids of traces.

use bulwark_common::SCHEMA;
use bulwark_gate::{EarlierGate, GateDecision};
use serde::{Deserialize, Serialize};

use crate::runs::{RECORD, RUNS};
use crate::{RunRecord, Store, TEMP_FOLDER, run_files};

const TREND_GATES: usize = 10;

#[derive(Deserialize)]
struct StoredGate {
    target: String,
    verdict: GateDecision,
    confidence: StoredConfidence,
    pass_rate: Option<f64>,
}

#[derive(Deserialize)]
struct StoredConfidence {
    score: u32,
}

/// The contents of `trace.json`: a run's trace id, and the collectors that accepted the trace.
#[derive(Serialize, Deserialize)]
struct TraceExportRecord {
    schema: u32,
    trace_id: String,
    spans: usize,
    sent: Vec<String>,
}

impl Store {
    /// Returns the target's latest gates, oldest first.
    pub fn gate_trend(&self, target: &str) -> Vec<EarlierGate> {
        let earlier = |run: String| {
            let gate = self
                .read::<StoredGate>(&format!("{RUNS}/{run}/{}", run_files::GATE))
                .ok()?
                .filter(|gate| gate.target == target)?;
            Some(EarlierGate {
                run,
                verdict: gate.verdict,
                confidence: gate.confidence.score,
                pass_rate: gate.pass_rate,
            })
        };
        let mut gates: Vec<_> = self.run_ids().into_iter().filter_map(earlier).take(TREND_GATES).collect();
        gates.reverse();
        gates
    }

    /// Records in a saved run which collectors accepted its trace.
    pub fn record_trace(
        &self,
        run: &str,
        trace_id: String,
        spans: usize,
        sent: Vec<String>,
    ) -> anyhow::Result<()> {
        let staged = format!("{TEMP_FOLDER}/{run}.{}", run_files::TRACE);
        self.write_durably(
            &staged,
            &run_files::json(&TraceExportRecord { schema: SCHEMA, trace_id, spans, sent })?,
        )?;
        Ok(self.dir.rename(&staged, &self.dir, format!("{RUNS}/{run}/{}", run_files::TRACE))?)
    }

    /// Returns the id of the target's latest trace that was sent to a collector.
    pub fn latest_trace(&self, target: &str) -> Option<String> {
        self.run_ids().into_iter().find_map(|run| {
            let receipt =
                self.read::<TraceExportRecord>(&format!("{RUNS}/{run}/{}", run_files::TRACE)).ok()??;
            let record = self.read::<RunRecord>(&format!("{RUNS}/{run}/{RECORD}")).ok()??;
            (record.target == target && !receipt.sent.is_empty()).then_some(receipt.trace_id)
        })
    }
}
