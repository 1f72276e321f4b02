//! The audit: six passes, two of which use a model. Only a failing trial makes a finding.

mod analysts;
mod auditor;
mod checkpoint;
mod confirmation;
mod context;
mod finding;
mod pass;
mod report;
mod review;
mod run;
mod searches;

pub use auditor::AuditOptions;
pub use checkpoint::{AuditProgress, AuditedTarget, CheckpointStore};
pub use context::AuditContext;
pub use finding::{AnalystOpinion, AuditFinding, AuditSeverity, DiscardedClaim};
pub use pass::{AuditPass, PassStatus};
pub use report::{AuditReport, PassReport, ReportedFinding};
pub use run::run;
