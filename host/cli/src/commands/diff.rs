//! `bulwark diff`.

use anyhow::Result;

use crate::flags::TrialFlags;

pub fn run(args: TrialFlags) -> Result<bool> {
    args.open()?.diff()
}
