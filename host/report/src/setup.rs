//! The results of `init` from a template, `build` and `doctor`.

use bulwark_core::build_spec::Kind;
use serde::Serialize;

#[derive(Serialize)]
pub struct ScaffoldReport {
    pub schema: u32,
    pub written: Vec<String>,
    /// The commands that the user should run next, in order.
    pub next: Vec<String>,
}

#[derive(Serialize)]
pub struct BuildSummary {
    pub schema: u32,
    pub components: Vec<BuiltComponent>,
}

#[derive(Serialize)]
pub struct BuiltComponent {
    pub file: String,
    pub kind: Kind,
    pub rebuilt: bool,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct DoctorReport {
    pub schema: u32,
    /// Whether the target has all that it needs.
    pub ok: bool,
    pub checks: Vec<DoctorCheck>,
}

#[derive(Serialize)]
pub struct DoctorCheck {
    pub name: String,
    pub ok: bool,
    /// Whether the current target needs this check to pass.
    pub needed: bool,
    pub found: String,
    pub mend: Option<String>,
}
