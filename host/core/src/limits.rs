//! Every limit, in one place. `docs/limits.md` lists them for users.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MIB: u64 = 1 << 20;
const DAY_MS: u64 = 24 * 60 * 60 * 1000;

pub const MAX_TEXT_FILE_BYTES: u64 = 16 * MIB;
pub const MAX_COMPONENT_BYTES: u64 = 256 * MIB;
pub const MAX_FILES_LISTED: usize = 10_000;
pub const MAX_FOLDER_DEPTH: usize = 16;
/// Of the folder that an agent is granted.
pub const MAX_GRANTED_BYTES: u64 = 1_024 * MIB;
pub const MAX_NAME_CHARS: usize = 100;
/// Of services, endpoints, faults, rules, candidates and builds, each.
pub const MAX_ITEMS: usize = 5_000;
pub const MAX_FIXES: usize = 48;
/// In one trial, and so in one search.
pub const MAX_FAULTS_AT_ONCE: usize = 64;
/// Of the calls to one endpoint, that a fault is aimed at one by one. A seed has seven bits for the number.
pub const MAX_AIMED_CALLS: u64 = 127;
pub const MAX_PACKS: usize = 100;
/// Of faults that each `use` the next.
pub const MAX_USE_DEPTH: usize = 8;
pub const MAX_CASSETTE_CALLS: usize = 100_000;
pub const MAX_CASSETTE_BYTES: u64 = 256 * MIB;
/// A HAR file or an OpenAPI document, once unpacked, and all that one `record` holds.
pub const MAX_IMPORT_BYTES: u64 = 256 * MIB;
/// Of containers and encodings inside each other, such as JSON in a string. A text that is deeper is replaced whole.
pub const MAX_SCRUB_DEPTH: usize = 24;
/// Of the files that one OpenAPI document is split over.
pub const MAX_IMPORT_FILES: usize = 20_000;
pub const MAX_TURNS: usize = 100;
/// Of each model request, that trials outside a last run share.
pub const MAX_SAMPLES: u64 = 1_000;
pub const MAX_LIVE_CALLS: u64 = 10_000_000;
/// For a live call to answer or send its next bytes, and for a real request that nobody waits for to land.
pub const UPSTREAM_WAIT_MS: u64 = 600_000;
pub const MAX_TRIES: u64 = 1_000;
pub const MAX_SENTENCE_CHARS: usize = 500;
pub const DEFAULT_LATENCY_MS: u64 = 50;
pub const MAX_LATENCY_MS: u64 = DAY_MS;

pub const MAX_EXPRESSION_BYTES: usize = 8_192;
pub const MAX_EXPRESSION_DEPTH: usize = 96;
/// One unit for each value, or 64 bytes of text, that an evaluation touches.
pub const MAX_EXPRESSION_COST: u64 = 5_000_000;

/// All the evaluations of one layer in one trial.
pub const MAX_LAYER_EXPRESSION_COST: u64 = 10 * MAX_EXPRESSION_COST;

pub const MAX_TRIALS: u64 = 100_000_000;
/// That `explore --max-faults` places in one trial.
pub const MAX_INJECTIONS: u64 = 16;
pub const MAX_SCENARIOS: u64 = 1_000;
pub const MAX_SCHEDULES: u64 = 5_000_000;
pub const MAX_SHARDS: u64 = 10_000;
/// Of one shard's output.
pub const MAX_SHARD_BYTES: u64 = 256 * MIB;
pub const MAX_JOBS: usize = 128;
/// The most trials that the Judge spends on showing that a rare fault has improved.
pub const MAX_SIGNIFICANCE_TRIALS: u64 = 50_000;
pub const MAX_NATIVE_SIGNIFICANCE_TRIALS: u64 = 1_000;
pub const MAX_ATTEMPTS_PER_FAULT: usize = 40;
pub const MAX_LAST_RUNS: u32 = 10;
/// What a fingerprint reads of a native agent's files. Past either, no old result counts as today's.
pub const MAX_FINGERPRINT_FILES: usize = 200_000;
pub const MAX_FINGERPRINT_BYTES: u64 = 4_096 * MIB;
/// Of a target whose files a proposal edits, and which is therefore copied.
pub const MAX_WORKSPACE_BYTES: u64 = 2_048 * MIB;
/// That one shield holds open.
pub const MAX_SHIELD_RUNS: u32 = 10_000;
pub const MAX_SHIELD_CONNECTIONS: usize = 20_000;
pub const MAX_RUN_ID_CHARS: usize = 128;
/// Of one real run, that closing it lists.
pub const MAX_ACTS_LISTED: usize = 100;
/// Of real traffic, that one gate runs.
pub const MAX_GATE_TASKS: u64 = 200;
/// For each fault, in a gate or a baseline.
pub const MAX_COMPARED_TRIALS: u64 = 100_000;

/// Of a model's answer to Bulwark: in tokens, and on the wire.
pub const MAX_MODEL_TOKENS: u64 = 1_000_000;
pub const MAX_MODEL_REPLY_BYTES: u64 = 8 * MIB;
/// Of one patch by a model, and of each file that it edits.
pub const MAX_PATCH_EDITS: usize = 100;
pub const MAX_PATCH_BYTES: usize = 1 << 20;
/// That one `generate` asks for, and the size of each.
pub const MAX_GENERATED: u64 = 50;
pub const MAX_SPEC_BYTES: usize = 64 * 1024;
/// In a tournament, or on a leaderboard.
pub const MAX_ENTRANTS: usize = 20;
/// That an audit gives its models.
pub const MAX_CONTEXT_BYTES: usize = 100_000;

/// The trials that a run's grid shows.
pub const MAX_CELLS_PER_ROW: u64 = 50_000;
pub const MAX_CELLS_PER_RUN: u64 = 2_000_000;
/// The failing trials that a run keeps whole.
pub const MAX_KEPT_PER_FAULT: usize = 3;
pub const MAX_KEPT_TRIAL_BYTES: usize = 1 << 20;
pub const MAX_KEPT_BYTES: usize = 16 << 20;
/// Of a request to the dashboard.
pub const MAX_API_REQUEST_BYTES: usize = 64 * 1024;
pub const MAX_EVENT_STREAMS: usize = 256;
/// Of one export to the watchdog, unpacked, and of one line of a file that it reads.
pub const MAX_EXPORT_BYTES: u64 = 32 * MIB;
/// Of one trace that the watchdog examines.
pub const MAX_TRACE_SPANS: u64 = 10_000;
pub const MAX_TRACE_BYTES: u64 = 64 * MIB;
/// That one trace is held to account for.
pub const MAX_VIOLATIONS: usize = 50;
/// Of each step of a case.
pub const MAX_STEP_TRIES: u32 = 5;
/// What shield holds for the watchdog: of one body, and in all.
pub const MAX_TAPPED_BYTES: usize = 1 << 20;
pub const MAX_TAP_BYTES: usize = 64 << 20;
/// Pauses and quarantined runs in one shield, each.
pub const MAX_HOLDS: usize = 100_000;
/// That the watchdog has added to one shield.
pub const MAX_GUARDS: usize = 32;

/// That a native agent holds open to one service, or to the proxy.
pub const MAX_CONNECTIONS: usize = 256;

/// Calls from one instance to the host. They cost almost no fuel, so fuel alone would not stop a spin on the clock.
pub const MAX_HOST_CALLS: u64 = 2_000_000;
/// Streams, timers and other handles that one instance holds at once.
pub const MAX_HANDLES: usize = 20_000;
pub const MAX_TABLE_ELEMENTS: usize = 200_000;
pub const MAX_HEADER_BYTES: usize = 64 * 1024;
pub const MAX_HEADERS: usize = 256;
pub const MAX_RANDOM_BYTES: u64 = 64 * 1024;
/// Choices, notes and acts of one plugin in one trial.
pub const MAX_RECORDS: u64 = 50_000;
pub const MAX_NOTE_CHARS: usize = 500;
/// A layer may send this many times the agent's limit on requests, to leave room for retries.
pub const LAYER_REQUEST_FACTOR: u64 = 20;
/// Virtual time allowed for requests in flight to land after the agent has ended.
pub const SETTLE_MS: u64 = 7 * DAY_MS;

/// The limits on one trial, which a manifest's `[limits]` can change.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    pub deadline_ms: u64,
    /// For a native agent, the real time until its first request.
    pub startup_ms: u64,
    pub steps: u64,
    pub requests: u64,
    pub fuel: u64,
    pub memory_bytes: u64,
    pub body_bytes: u64,
    /// All that one agent, layer or backend sends in a trial.
    pub traffic_bytes: u64,
    /// For each of the answer, stdout and stderr.
    pub output_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            deadline_ms: 30_000,
            startup_ms: 30_000,
            steps: 200,
            requests: 1_000,
            fuel: 2_000_000_000,
            memory_bytes: 256 * MIB,
            body_bytes: 16 * MIB,
            traffic_bytes: 256 * MIB,
            output_bytes: 4 * MIB,
        }
    }
}

impl Limits {
    /// Each limit's name, its value, and the most that it may be set to.
    pub fn with_ceilings(&self) -> [(&'static str, u64, u64); 9] {
        [
            ("deadline_ms", self.deadline_ms, DAY_MS),
            ("startup_ms", self.startup_ms, DAY_MS / 24),
            ("steps", self.steps, 100_000),
            ("requests", self.requests, 100_000),
            ("fuel", self.fuel, 1_000_000_000_000),
            ("memory_bytes", self.memory_bytes, 4_096 * MIB),
            ("body_bytes", self.body_bytes, 100 * MIB),
            ("traffic_bytes", self.traffic_bytes, 4_096 * MIB),
            ("output_bytes", self.output_bytes, 100 * MIB),
        ]
    }
}
