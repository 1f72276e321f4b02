//! Reads what an agent's owners give an audit: background text, and the risks that they accept.

use std::sync::Arc;

use bulwark_common::InputError;
use bulwark_common::limits::MAX_AUDIT_CONTEXT_BYTES;
use bulwark_common::source::SourceFile;
use serde::Deserialize;

use crate::finding::AuditFinding;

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
        let is_only = |wanted: &Option<String>, all: &[String]| {
            wanted.as_ref().is_none_or(|wanted| all.iter().all(|each| each == wanted))
        };
        self.id.as_ref().is_none_or(|id| *id == finding.id)
            && is_only(&self.rule, &finding.rules)
            && is_only(&self.fault, faults)
            && (self.fault.is_none() || !faults.is_empty())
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
            let limit = format!("the limit of {MAX_AUDIT_CONTEXT_BYTES} bytes");
            return Err(InputError::new(format!("the context in {} is over {limit}", source.name)));
        }
        let is_vague = |risk: &Risk| {
            [&risk.id, &risk.rule, &risk.fault].iter().all(|key| key.is_none())
                || risk.reason.trim().is_empty()
        };
        let Some(index) = context.accepted.iter().position(is_vague) else { return Ok(context) };
        let message = "an accepted risk needs a `reason`, and an `id`, a `rule` or a `fault`";
        Err(source.at("/accepted").key(index).error(message))
    }
}
