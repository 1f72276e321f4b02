//! What tests and static analysis add to a report, for a subject that has those in place of trials.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::pass::AuditPass;

/// The test that shows a finding.
#[derive(Clone, Serialize, Deserialize)]
pub struct TestEvidence {
    /// What happens when it runs.
    pub result: String,
    /// The calls that lead to the failure.
    pub steps: Vec<String>,
    /// The text of each file that it needs, by name.
    pub files: BTreeMap<String, String>,
}

/// A warning of a static analyser. No test stands behind it, so it is no finding.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnconfirmedResult {
    pub check: String,
    pub impact: String,
    pub confidence: String,
    pub location: Option<String>,
    pub description: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PropertyStatus {
    /// No random input broke it.
    Held,
    /// No input can break it.
    Verified,
    Violated,
    Timeout,
    /// Its test showed nothing either way.
    Unverified,
}

impl PropertyStatus {
    pub fn name(self) -> &'static str {
        ["held", "verified", "violated", "timeout", "unverified"][self as usize]
    }
}

/// What one test showed of a property.
#[derive(Clone, Serialize, Deserialize)]
pub struct PropertyResult {
    pub test: String,
    /// The owners' sentence, if a model wrote the test from one.
    pub property: Option<String>,
    pub found_by: AuditPass,
    pub status: PropertyStatus,
    pub detail: String,
}
