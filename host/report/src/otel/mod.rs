//! OpenTelemetry traces of runs: making one, and reading one back.

mod readback;
mod span;
mod tracer;
mod trial;

pub use self::readback::Readback;
pub use self::tracer::Tracer;
