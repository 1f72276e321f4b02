//! What models are shown of a target and its trials. Seeds and header values are always left out.

mod asking;
mod describe;
mod manuals;

pub use asking::*;
pub use describe::*;
pub use manuals::*;
