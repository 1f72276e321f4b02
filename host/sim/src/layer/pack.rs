//! Makes a pack: the fault interpreter, with specs written into the slot that it keeps for them.

use anyhow::{Context, Result};
use bulwark_common::InputError;
use bulwark_manifest::PackedFault;

use super::load::FAULT_INTERPRETER;
use crate::plugin;

/// The slot's marker and size. Both must match `faults/interpreter/src/packed.rs`.
const SLOT_MARKER: &[u8] = b"bulwark pack slot 1\n";
const SLOT_BYTES: usize = 256 << 10;

/// The room for specs: the slot, less its marker, a terminating zero and one reserved last byte.
const MAX_PACK_BYTES: usize = SLOT_BYTES - SLOT_MARKER.len() - 2;

/// Builds a component that describes and injects these faults.
pub fn pack(faults: &[PackedFault]) -> Result<Vec<u8>> {
    let specs = serde_json::to_vec(faults)?;
    let size = specs.len();
    if size > MAX_PACK_BYTES {
        let message = format!("these specs take {size} bytes, and a compiled pack holds {MAX_PACK_BYTES}");
        return Err(InputError::new(message).hint("split them over several packs").into());
    }
    let mut module = FAULT_INTERPRETER.to_vec();
    let is_slot = |start: &usize| {
        module[*start..].starts_with(SLOT_MARKER)
            && module[start + SLOT_MARKER.len()..][..MAX_PACK_BYTES].iter().all(|byte| *byte == 0)
    };
    let start = (0..module.len().saturating_sub(SLOT_BYTES)).find(is_slot);
    let start = start.context("the fault interpreter has no slot")?;
    module[start + SLOT_MARKER.len()..][..size].copy_from_slice(&specs);
    plugin::encode(&module)
}
