//! The merge gate: compares a change with its base, in pairs of trials that share a task, a seed and a fault.

mod alignment;
mod base_services;
mod compare;
mod confidence;
mod grading;
mod leads;
mod model_changes;
mod observation;
mod options;
mod pairs;
mod reasons;
mod report;
mod run;
mod sides;

pub use alignment::Alignment;
pub use grading::Grader;
pub use model_changes::ChangedFile;
pub use options::GateOptions;
pub use report::*;
pub use run::run;
pub use sides::prepare_sides;
