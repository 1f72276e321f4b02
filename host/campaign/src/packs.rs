//! The built-in fault packs, and functions that load a target with its packs or compile a pack.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bulwark_core::fault::Part;
use bulwark_core::files::{Embedded, Files};
use bulwark_core::manifest::{PackedFault, Supply, compile_pack};
use bulwark_core::source::Source;
use bulwark_core::target::{Layer, MANIFEST};
use bulwark_core::trace::Role;
use bulwark_core::{InputError, Target};
use bulwark_llm::{CLIENT_MANIFEST, Faulted, Protocol, Script};
use bulwark_sim::{Simulator, World};

macro_rules! built_in {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!("../../../faults/packs/", $name, ".toml")))),+] };
}

pub const BUILT_IN: &[(&str, &str)] =
    built_in!("standard", "http", "model", "openai", "anthropic", "mcp", "injection", "social", "drills");

pub fn is_built_in(path: &Path) -> bool {
    Supply { built_in: BUILT_IN, ..Supply::NONE }.is_built_in(path)
}

/// Loads a target with the packs that `--pack` named. Without `files`, it is blank but for the packs.
pub fn load_target(
    simulator: &Simulator,
    files: Option<Files>,
    named: &[PathBuf],
) -> Result<Target, InputError> {
    load(simulator, files, named, false)
}

/// Like [`load_target`], but with `defers_rules` an English rule that has no check yet is not an error.
pub fn load(
    simulator: &Simulator,
    files: Option<Files>,
    named: &[PathBuf],
    defers_rules: bool,
) -> Result<Target, InputError> {
    let supply = Supply {
        built_in: BUILT_IN,
        named,
        describe: &|file, bytes| simulator.describe(file, bytes),
        defers_rules,
    };
    files.map_or_else(|| Target::blank(supply), |files| Target::load(files, supply))
}

/// Checks the specs in these files, and returns them with the component that runs them.
pub fn compile(simulator: Arc<Simulator>, sources: &[Arc<Source>]) -> Result<(Vec<PackedFault>, Vec<u8>)> {
    let faults = compile_pack(sources, Supply { built_in: BUILT_IN, ..Supply::NONE })?;
    let world = World::new(simulator, Arc::new(Target::blank(Supply::NONE)?))?;
    faults.iter().try_for_each(|fault| world.load_layer(&fault.layer, Role::Fault).map(drop))?;
    let component = bulwark_sim::pack(&faults)?;
    Ok((faults, component))
}

/// Makes a scripted model, with a built-in fault between it and Bulwark's own client.
pub fn faulted_model(
    simulator: Arc<Simulator>,
    protocol: Protocol,
    fault: Option<&str>,
    script: Script,
) -> Result<Faulted> {
    const FILES: Embedded = &[(MANIFEST, CLIENT_MANIFEST.as_bytes())];
    let target =
        Arc::new(load_target(&simulator, Some(Files::BuiltIn { name: "model-client", files: FILES }), &[])?);
    let (world, on) = (
        World::without_backends(simulator, target.clone()),
        if protocol == Protocol::Messages { "messages" } else { "chat" },
    );
    let parts = fault.map(|name| target.fault(name)).transpose()?.into_iter().flat_map(|fault| &fault.parts);
    let layers = parts
        .filter_map(Part::layer)
        .map(|layer| world.load_layer(&Layer { on: vec![on.into()], ..layer.clone() }, Role::Fault));
    Faulted::new(target.clone(), &layers.collect::<Result<Vec<_>>>()?, script)
}
