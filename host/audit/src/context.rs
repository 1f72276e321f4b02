//! Reads what an agent's owners give an audit: background text, and the risks that they accept.

use std::sync::Arc;

use bulwark_common::InputError;
use bulwark_common::limits::MAX_AUDIT_CONTEXT_BYTES;
use bulwark_common::source::SourceFile;
use serde::Deserialize;

use crate::AuditFinding;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct AuditContext {
    #[serde(rename = "schema")]
    _schema: Option<u32>,
    #[serde(rename = "context")]
    pub text: String,
    pub accepted: Vec<Risk>,
}

/// A risk that the owners accept. It covers the findings that match every field that is set.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Risk {
    id: Option<String>,
    rule: Option<String>,
    fault: Option<String>,
    pub reason: String,
}

impl Risk {
    /// Whether this risk covers the finding. It does not if the finding also involves another rule or fault.
    pub fn covers(&self, finding: &AuditFinding) -> bool {
        let faults =
            if finding.injections.is_empty() { finding.fault.as_slice() } else { &finding.injections };
        self.id.iter().all(|id| *id == finding.id)
            && self.rule.iter().all(|rule| finding.rules.iter().all(|broken| broken == rule))
            && self
                .fault
                .iter()
                .all(|fault| !faults.is_empty() && faults.iter().all(|struck| struck == fault))
    }
}

impl AuditContext {
    /// Parses a context file. If its name does not end in `.toml`, the whole file is background text.
    pub fn read(source: &Arc<SourceFile>) -> Result<Self, InputError> {
        let context: Self = match source.name.to_lowercase().ends_with(".toml") {
            true => source.parse()?,
            false => Self { text: source.text.clone(), ..Self::default() },
        };
        if context.text.len() > MAX_AUDIT_CONTEXT_BYTES {
            return Err(InputError::new(format!(
                "the context in {} is over the limit of {MAX_AUDIT_CONTEXT_BYTES} bytes",
                source.name
            )));
        }
        let is_vague = |risk: &Risk| {
            [&risk.id, &risk.rule, &risk.fault].iter().all(|key| key.is_none())
                || risk.reason.trim().is_empty()
        };
        match context.accepted.iter().position(is_vague) {
            Some(index) => Err(source
                .at("/accepted")
                .key(index)
                .error("an accepted risk needs a `reason`, and an `id`, a `rule` or a `fault`")),
            None => Ok(context),
        }
    }
}
