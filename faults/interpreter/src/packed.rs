//! The specs of a compiled pack. `bulwark pack` writes them over this slot in a copy of the
//! interpreter's bytes, so that making a pack takes no compiler.

use bulwark_sdk::layer::{About, Needs};
use serde::Deserialize;
use serde_json::{Map, Value};

/// `host/sim/src/layer/pack.rs` finds the slot by this, and knows its size.
const MARK: &[u8] = b"bulwark pack slot 1\n";
const SLOT_BYTES: usize = 256 << 10;

/// The mark, then a JSON list, then zeros.
static SLOT: [u8; SLOT_BYTES] = {
    let mut slot = [0; SLOT_BYTES];
    slot.split_at_mut(MARK.len()).0.copy_from_slice(MARK);
    // So that no linker leaves the zeros out of the file.
    slot[SLOT_BYTES - 1] = b'\n';
    slot
};

#[derive(Deserialize)]
struct Packed {
    name: String,
    about: String,
    on: Vec<String>,
    apis: Vec<String>,
    group: Option<String>,
    spec: Map<String, Value>,
}

fn faults() -> Vec<Packed> {
    // The compiler must not assume that the slot is still empty.
    let text = std::hint::black_box(&SLOT)[MARK.len()..].split(|byte| *byte == 0).next().unwrap_or_default();
    if text.is_empty() { Vec::new() } else { serde_json::from_slice(text).expect("`bulwark pack` wrote it") }
}

/// `None` for the plain interpreter.
pub fn catalogue() -> Option<Vec<About>> {
    let leak = |words: Vec<String>| &*words.into_iter().map(|word| &*word.leak()).collect::<Vec<_>>().leak();
    let describe = |Packed { name, about, on, apis, group, .. }| {
        let about = About::fault(name.leak(), about.leak()).needs(Needs::TASK).on(leak(on)).apis(leak(apis));
        group.map_or(about, |group: String| about.group(group.leak()))
    };
    Some(faults().into_iter().map(describe).collect::<Vec<_>>()).filter(|faults| !faults.is_empty())
}

/// Empty unless the pack has a fault of this name.
pub fn spec(name: &str) -> Map<String, Value> {
    faults().into_iter().find(|fault| fault.name == name).map(|fault| fault.spec).unwrap_or_default()
}
