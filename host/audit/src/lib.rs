//! The audit: six passes, two of which use a model. Only a failure that can be run again makes a finding.
//!
//! The passes, checkpoints and report serve any [`AuditSubject`]. This crate also holds the passes for an agent.

mod analysts;
mod auditor;
mod checkpoint;
mod confirmation;
mod context;
mod evidence;
mod finding;
mod pass;
mod report;
mod review;
mod run;
mod searches;
mod subject;

pub use auditor::AuditOptions;
pub use checkpoint::{AuditProgress, AuditedTarget, CheckpointStore, PassResult};
pub use context::AuditContext;
pub use evidence::{PropertyResult, PropertyStatus, TestEvidence, UnconfirmedResult};
pub use finding::{AnalystOpinion, AuditFinding, AuditSeverity, DiscardedClaim, REASON_CHARS, is_disputed};
pub use pass::{AGENT_PASSES, AuditPass, PassNames, PassStatus};
pub use report::{AuditReport, PassReport, ReportedFinding};
pub use review::{REVIEW_FORMAT, ReviewAnswer, review_findings};
pub use run::run;
pub use subject::{AuditSubject, PassChoice, run_passes};
