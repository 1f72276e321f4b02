//! Writes a target: from a recording, from a HAR or OpenAPI file, or from a template.

mod draft;
mod first_attack;
mod import;
mod record;
mod scaffold;
mod verify;

pub use self::draft::DraftOptions;
pub use self::import::{ImportSource, import};
pub use self::record::record;
pub use self::scaffold::{Template, scaffold};
