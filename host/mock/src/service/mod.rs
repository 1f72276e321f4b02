//! A service that answers any request to its endpoints from the nearest recording, and remembers its writes.

mod address;
mod changes;
mod documents;
mod fitting;
mod simulated;
mod templates;

pub use address::request_fields;
pub use fitting::{is_later_page, outer_lists, token_fields};
pub use simulated::{ServiceState, SimulatedService};
