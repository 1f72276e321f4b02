//! The options of a gate.

use bulwark_core::fault::Group;

use crate::grading::Grader;
use crate::model_changes::ChangedFile;
use crate::report::{EarlierGate, Revision};

pub struct GateOptions {
    pub base: Revision,
    pub seed: u64,
    /// The pairs to run for each fault. As many clean pairs run, and at least one for each task.
    pub pairs: u64,
    /// The faults to run, by name and below by group. They select among the faults of both sides.
    pub faults: Vec<String>,
    pub groups: Vec<Group>,
    pub has_traffic: bool,
    /// A warning that names the lines of the traffic file that hold no task.
    pub skipped_traffic_warning: Option<String>,
    /// Whether calls to a live model are allowed.
    pub allow_live_calls: bool,
    pub changed_files: Vec<ChangedFile>,
    pub trend: Vec<EarlierGate>,
    pub grader: Option<Grader>,
}
