//! The limits that several crates share. `docs/reference/limits.md` lists every limit for users.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const MIB: u64 = 1 << 20;
const DAY_MS: u64 = 24 * 60 * 60 * 1000;

pub const MAX_TEXT_FILE_BYTES: u64 = 16 * MIB;
pub const MAX_COMPONENT_BYTES: u64 = 256 * MIB;
pub const MAX_FILES_LISTED: usize = 10_000;
pub const MAX_FOLDER_DEPTH: usize = 16;
/// The size of the folder that an agent is allowed to read.
pub const MAX_AGENT_FOLDER_BYTES: u64 = 1_024 * MIB;
pub const MAX_NAME_CHARS: usize = 100;
/// The most services, endpoints, faults, rules, candidates or builds, each counted separately.
pub const MAX_ITEMS: usize = 5_000;
pub const MAX_FIXES: usize = 48;
/// The most faults in one trial, and so in one search.
pub const MAX_FAULTS_AT_ONCE: usize = 64;
/// The most calls to one endpoint that a fault can be aimed at. A seed has seven bits for the number.
pub const MAX_AIMED_CALLS: u64 = 127;
pub const MAX_PACKS: usize = 100;
/// The longest chain of faults in which each names the next in its `use`.
pub const MAX_USE_DEPTH: usize = 8;
pub const MAX_CASSETTE_CALLS: usize = 100_000;
pub const MAX_CASSETTE_BYTES: u64 = 256 * MIB;
/// The size of a HAR file or an OpenAPI document once unpacked, and of all that one `record` holds.
pub const MAX_IMPORT_BYTES: u64 = 256 * MIB;
/// How deeply scrubbing follows nested encodings, such as JSON in a string. Deeper text is replaced whole.
pub const MAX_SCRUB_DEPTH: usize = 24;
/// The most files that one OpenAPI document may be split over.
pub const MAX_IMPORT_FILES: usize = 20_000;
pub const MAX_TURNS: usize = 100;
/// The most runs that the faults of the process add to one trial.
pub const MAX_EXTRA_RUNS: u64 = 8;
/// The size of a key that a fix stores a value under, and how long the value may be kept.
pub const MAX_STORE_KEY_BYTES: usize = 1_024;
pub const MAX_STORE_KEEP_MS: u64 = 400 * DAY_MS;
/// The most samples of each model request that trials outside a last run share.
pub const MAX_SAMPLES: u64 = 1_000;
pub const MAX_LIVE_CALLS: u64 = 10_000_000;
/// How long to wait for a live call's next bytes, or for an abandoned real request to finish.
pub const UPSTREAM_WAIT_MS: u64 = 600_000;
pub const MAX_TRIES: u64 = 1_000;
pub const MAX_SENTENCE_CHARS: usize = 500;
pub const DEFAULT_LATENCY_MS: u64 = 50;
pub const MAX_LATENCY_MS: u64 = DAY_MS;

pub const MAX_EXPRESSION_BYTES: usize = 8_192;
pub const MAX_EXPRESSION_DEPTH: usize = 96;
/// The budget of one evaluation. Each value, or 64 bytes of text, that it touches costs one unit.
pub const MAX_EXPRESSION_COST: u64 = 5_000_000;

/// The budget of all the evaluations of one layer in one trial.
pub const MAX_LAYER_EXPRESSION_COST: u64 = 10 * MAX_EXPRESSION_COST;

pub const MAX_TRIALS: u64 = 100_000_000;
/// The most injections that `explore --max-faults` places in one trial.
pub const MAX_INJECTIONS: u64 = 16;
pub const MAX_SCENARIOS: u64 = 1_000;
pub const MAX_SCHEDULES: u64 = 5_000_000;
pub const MAX_SHARDS: u64 = 10_000;
/// The size of one shard's output.
pub const MAX_SHARD_BYTES: u64 = 256 * MIB;
pub const MAX_JOBS: usize = 128;
/// The most files and bytes that a native agent's fingerprint reads. Past either, no old result is reused.
pub const MAX_FINGERPRINT_FILES: usize = 200_000;
pub const MAX_FINGERPRINT_BYTES: u64 = 4_096 * MIB;
/// The size of a target that is copied so that a proposal can edit its files.
pub const MAX_WORKSPACE_BYTES: u64 = 2_048 * MIB;
pub const MAX_RUN_ID_CHARS: usize = 128;
/// The most acts that are listed when a real run is closed.
pub const MAX_ACTS_LISTED: usize = 100;
/// The most tasks from real traffic that one gate runs.
pub const MAX_GATE_TASKS: u64 = 200;
/// The most trials of each fault in a gate or a baseline.
pub const MAX_COMPARED_TRIALS: u64 = 100_000;

/// The size of a model's answer to Bulwark, in tokens and then in bytes.
pub const MAX_MODEL_TOKENS: u64 = 1_000_000;
pub const MAX_MODEL_REPLY_BYTES: u64 = 8 * MIB;
/// The most faults that one `generate` asks for, and then the size of each one's spec.
pub const MAX_GENERATED_FAULTS: u64 = 50;
pub const MAX_SPEC_BYTES: usize = 64 * 1024;
/// The most competitors in a tournament or on a leaderboard.
pub const MAX_COMPETITORS: usize = 20;
/// The size of the context that an audit gives its models.
pub const MAX_AUDIT_CONTEXT_BYTES: usize = 100_000;

/// The size of a request to the dashboard.
pub const MAX_API_REQUEST_BYTES: usize = 64 * 1024;

/// The most connections that a native agent holds open to one service, or to the proxy.
pub const MAX_CONNECTIONS: usize = 256;

/// The most calls from one instance to the host. They cost almost no fuel, so fuel would not stop a loop.
pub const MAX_HOST_CALLS: u64 = 2_000_000;
/// The most streams, timers and other handles that one instance holds at once.
pub const MAX_HANDLES: usize = 20_000;
pub const MAX_TABLE_ELEMENTS: usize = 200_000;
pub const MAX_HEADER_BYTES: usize = 64 * 1024;
pub const MAX_HEADERS: usize = 256;
pub const MAX_RANDOM_BYTES: u64 = 64 * 1024;
/// The most choices, notes and acts of one plugin in one trial.
pub const MAX_PLUGIN_RECORDS: u64 = 50_000;
pub const MAX_NOTE_CHARS: usize = 500;
/// A layer may send this many times the agent's limit on requests, to leave room for retries.
pub const LAYER_REQUEST_FACTOR: u64 = 20;
/// The virtual time that requests in flight get to finish after the agent has ended.
pub const SETTLE_MS: u64 = 7 * DAY_MS;

/// The longest deadline that timeouts are planned for, unless healthy runs are slow. It has room for one model call.
const PLANNED_DEADLINE_MS: u64 = 160_000;

/// The limits on one trial, which a manifest's `[limits]` can change.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    pub deadline_ms: u64,
    /// For a native agent, the time until its first request, or until its server is ready.
    pub startup_ms: u64,
    /// For a native agent, the real time that it gets after `startup_ms`. By default it is `deadline_ms`,
    /// but at most five minutes in virtual time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub real_time_ms: Option<u64>,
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
            real_time_ms: None,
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
    /// Returns the limits of a trial in real time, whose deadline is no later than `real_time_ms`.
    pub fn in_real_time(self) -> Self {
        Self { deadline_ms: self.deadline_ms.min(self.real_time_ms.unwrap_or(u64::MAX)), ..self }
    }

    /// Returns the deadline that timeouts are planned for, given how long a healthy run takes.
    /// A deadline that is long enough for an SDK's retries is no guide to how long a call should wait.
    pub fn planned_deadline_ms(&self, healthy_run_ms: u64) -> u64 {
        self.deadline_ms.min(PLANNED_DEADLINE_MS.max(4 * healthy_run_ms))
    }

    /// Returns each limit's name, its value, and the most that it may be set to.
    pub fn with_maximums(&self) -> [(&'static str, u64, u64); 10] {
        [
            ("deadline_ms", self.deadline_ms, DAY_MS),
            ("startup_ms", self.startup_ms, DAY_MS / 24),
            ("real_time_ms", self.real_time_ms.unwrap_or(1), DAY_MS),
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
