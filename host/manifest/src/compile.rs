//! Reads the specs that `bulwark pack` puts into one component.

use std::sync::Arc;

use bulwark_common::source::{SourceFile, to_json};
use bulwark_core::fault::{DefinedIn, Group, INTERPRETER};
use bulwark_core::target::{Api, Layer, LayerOrigin};
use serde::Serialize;
use serde_json::Value;

use crate::catalogue::FaultCatalogue;
use crate::faults::SPEC_KEYS;
use crate::packs::{PackSources, parse_toml_pack};
use crate::{InputResult, schema};

/// One fault of a compiled pack, in the form that the interpreter reads from its embedded data.
#[derive(Serialize)]
pub struct PackedFault {
    pub name: String,
    pub about: String,
    pub on: Vec<String>,
    pub apis: Vec<Api>,
    pub group: Option<Group>,
    pub spec: Value,
    /// The fault as a layer, for the interpreter to validate. It is not bound to any target's endpoints.
    #[serde(skip)]
    pub layer: Layer,
}

/// Resolves the fault specs in `sources`. A spec may `use` another in these files, or a built-in one.
pub fn compile_pack(sources: &[Arc<SourceFile>], pack_sources: PackSources) -> InputResult<Vec<PackedFault>> {
    let pack = |(index, source): (usize, &Arc<SourceFile>)| {
        parse_toml_pack(String::new(), DefinedIn::Pack(index), source)
    };
    let mut packs = sources.iter().enumerate().map(pack).collect::<InputResult<Vec<_>>>()?;
    packs.extend(pack_sources.parse_built_in_packs(&[], false, &SourceFile::new("", "").at(""))?);
    let catalogue = FaultCatalogue { packs: &packs, services: &[], endpoints: &[], has_backend: false };
    let mut packed: Vec<PackedFault> = Vec::new();
    for (number, pack) in packs[..sources.len()].iter().enumerate() {
        if !pack.candidates.is_empty() {
            return Err(pack
                .root
                .key("candidates")
                .error("only fault specs can be compiled")
                .hint("ship the candidates as a .toml playbook"));
        }
        for fault_index in (0..pack.faults.len()).map(|index| (number, index)) {
            let own = catalogue.raw_fault(fault_index)?;
            let says_permanent = own.table.contains_key("permanent");
            let mut raw = catalogue.resolve_use(own, fault_index, false, 0)?;
            // Drop an inherited `permanent`: a component cannot declare it, and the fault only gets stricter.
            if !says_permanent {
                raw.table.remove("permanent");
            }
            let origin = &raw.origin;
            if let Some(key) = ["component", "with", "state", "together", "pick", "at", "permanent"]
                .iter()
                .find(|key| raw.table.contains_key(**key))
            {
                let error = origin
                    .key(key)
                    .error(format!("a fault with `{key}` is no plain spec, and cannot be compiled"));
                return Err(error.hint("ship it in a .toml pack, where it can `use` the compiled faults"));
            }
            let name = raw.name()?.ok_or_else(|| origin.error("the fault needs a `name`"))?;
            if packed.iter().any(|earlier| earlier.name == name) {
                return Err(origin.key("name").error(format!("two faults are called `{name}`")));
            }
            let on = raw.get::<schema::Names>("on")?.map(Vec::from).filter(|on| !on.is_empty());
            let on = on.ok_or_else(|| {
                origin.error("the fault needs `on`: an endpoint, an effect, \"any\" or \"task\"")
            })?;
            let spec = raw.table.clone().into_iter().filter(|(key, _)| SPEC_KEYS.contains(&key.as_str()));
            let spec = to_json(spec.collect::<toml::Table>().into());
            let place = Some(LayerOrigin { table: origin.clone(), config: origin.clone() });
            packed.push(PackedFault {
                layer: Layer {
                    name: Some(name.clone()),
                    origin: place,
                    ..Layer::new(INTERPRETER, on.clone(), spec.clone())
                },
                about: raw.get("about")?.unwrap_or_default(),
                apis: raw.list("api")?.unwrap_or_default(),
                group: raw.get("group")?,
                name,
                on,
                spec,
            });
        }
    }
    Ok(packed)
}
