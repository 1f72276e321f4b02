//! The history that later runs look up: the verdicts of gates, and the ids of traces.

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_gate::EarlierGate;
use serde::{Deserialize, Serialize};

use crate::run_files::{GATE, RECORD, TRACE, json};
use crate::store::RUNS;
use crate::stored::StoredGate;
use crate::{RunRecord, Store};

const TREND_GATES: usize = 10;

/// The contents of `trace.json`: a run's trace id, and the collectors that accepted the trace.
#[derive(Serialize, Deserialize)]
struct TraceExport {
    schema: u32,
    trace_id: String,
    spans: usize,
    sent: Vec<String>,
}

impl Store {
    /// Returns the target's latest gates, oldest first.
    pub fn gate_trend(&self, target: &str) -> Vec<EarlierGate> {
        let earlier = |run: String| {
            let gate: StoredGate = self.read_in(&run, GATE).ok()??;
            let StoredGate { verdict, confidence, pass_rate, .. } = gate;
            (gate.target == target).then_some(EarlierGate {
                run,
                verdict,
                confidence: confidence.score,
                pass_rate,
            })
        };
        let mut gates: Vec<_> = self.run_ids().into_iter().filter_map(earlier).take(TREND_GATES).collect();
        gates.reverse();
        gates
    }

    /// Records in a saved run which collectors accepted its trace.
    pub fn record_trace(&self, run: &str, trace_id: String, spans: usize, sent: Vec<String>) -> Result<()> {
        let export = TraceExport { schema: SCHEMA, trace_id, spans, sent };
        Ok(self.write(format!("{RUNS}/{run}/{TRACE}"), &json(&export)?)?)
    }

    /// Returns the id of the target's latest trace that was sent to a collector.
    pub fn latest_trace(&self, target: &str) -> Option<String> {
        self.run_ids().into_iter().find_map(|run| {
            let export: TraceExport = self.read_in(&run, TRACE).ok()??;
            let record: RunRecord = self.read_in(&run, RECORD).ok()??;
            (record.target == target && !export.sent.is_empty()).then_some(export.trace_id)
        })
    }
}
