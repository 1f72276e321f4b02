//! Compiles a file into a component, and refuses one that imports more than its kind of plugin may.

use bulwark_common::files::Files;
use bulwark_common::limits::MAX_COMPONENT_BYTES;
use bulwark_common::text::{clip, one_line};
use wasi_preview1_component_adapter_provider as adapters;
use wasmparser::{Chunk, Parser, Payload};
use wasmtime::component::Component;

use crate::Simulator;

const CONTRACT: &str = "bulwark:plugin/";
const CONTRACT_VERSION: &str = "@0.1.";
const CORE_MODULE_HEADER: &[u8] = b"\0asm\x01\0\0\0";

const PROGRAM_EXPORT: &str = "wasi:cli/run@";
const SOCKETS: &str = "wasi:sockets/";

/// A custom section by which a component says that it holds a language's runtime.
const RUNTIME_SECTION: &str = "bulwark-runtime";

/// The WASI interfaces that every plugin may import, since a language's runtime needs them to start.
const RUNTIME_IMPORTS: [&str; 5] =
    ["wasi:cli/", "wasi:clocks/", "wasi:filesystem/", "wasi:io/", "wasi:random/"];

#[derive(Clone, Copy)]
pub enum PluginKind {
    Agent,
    Backend,
    Layer,
}

impl PluginKind {
    fn name(self) -> &'static str {
        match self {
            Self::Agent => "an agent",
            Self::Backend => "a backend",
            Self::Layer => "a layer",
        }
    }

    fn may_import(self, name: &str) -> bool {
        let own: &[&str] = match self {
            // Runtimes import sockets whether or not the program uses them. Using one ends the trial.
            Self::Agent => &["wasi:http/", SOCKETS],
            Self::Backend => &["bulwark:plugin/types@", "bulwark:plugin/trial@"],
            Self::Layer => &[CONTRACT],
        };
        own.iter().chain(&RUNTIME_IMPORTS).any(|prefix| name.starts_with(prefix))
    }

    /// The message for a component whose imports or exports do not fit.
    pub fn mismatch_message(self, file: &str, error: &wasmtime::Error) -> String {
        format!("{file} is not {} by the contract in `wit/`: {}", self.name(), short_message(error))
    }
}

fn short_message(error: &impl std::fmt::Display) -> String {
    clip(&one_line(&format!("{error:#}")), 300)
}

pub fn unreadable_message(files: &Files, file: &str, error: &std::io::Error) -> String {
    format!("cannot read {}: {error}", files.display(file))
}

pub fn read(files: &Files, file: &str) -> Result<Vec<u8>, String> {
    files.read(file, MAX_COMPONENT_BYTES).map_err(|error| unreadable_message(files, file, &error))
}

pub struct Plugin {
    pub component: Component,
    /// Whether it is a `wasi:cli` command that does not export Bulwark's `run`.
    pub is_program: bool,
    /// Whether it holds a language runtime, which imports sockets and asks for folders even if unused.
    pub has_runtime: bool,
}

/// Iterates over the top-level sections of a module or a component, up to the first malformed one.
fn sections(mut bytes: &[u8]) -> impl Iterator<Item = Payload<'_>> {
    let mut parser = Parser::new(0);
    std::iter::from_fn(move || {
        let Ok(Chunk::Parsed { consumed, payload }) = parser.parse(bytes, true) else { return None };
        let nested = match &payload {
            Payload::End(_) => return None,
            Payload::ModuleSection { unchecked_range, .. }
            | Payload::ComponentSection { unchecked_range, .. } => unchecked_range.len(),
            Payload::CodeSectionStart { size, .. } => {
                parser.skip_section();
                *size as usize
            }
            _ => 0,
        };
        bytes = bytes.get(consumed + nested..)?;
        Some(payload)
    })
}

/// The contents of the last custom section with this name.
pub fn custom_section<'a>(bytes: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let named = sections(bytes).filter_map(|section| match section {
        Payload::CustomSection(custom) if custom.name() == name => Some(custom.data()),
        _ => None,
    });
    named.last()
}

/// Lists the module name of each import of a core module, with repeats. A component gives none.
pub fn imported_modules(bytes: &[u8]) -> impl Iterator<Item = &str> {
    let imports = sections(bytes).filter_map(|section| match section {
        Payload::ImportSection(imports) => Some(imports.into_imports().map_while(Result::ok)),
        _ => None,
    });
    imports.flatten().map(|import| import.module)
}

fn exports_start(module: &[u8]) -> bool {
    sections(module).any(|section| match section {
        Payload::ExportSection(exports) => {
            exports.into_iter().map_while(Result::ok).any(|export| export.name == "_start")
        }
        _ => false,
    })
}

/// Makes a component of a core module that carries its WIT, or is written for WASI preview 1, or both.
pub fn encode(module: &[u8]) -> anyhow::Result<Vec<u8>> {
    const PREVIEW_1: &str = adapters::WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME;
    let adapter = match exports_start(module) {
        true => Some(adapters::WASI_SNAPSHOT_PREVIEW1_COMMAND_ADAPTER),
        false => imported_modules(module)
            .any(|name| name == PREVIEW_1)
            .then_some(adapters::WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER),
    };
    let encoder = wit_component::ComponentEncoder::default().module(module)?;
    adapter.into_iter().try_fold(encoder, |encoder, adapter| encoder.adapter(PREVIEW_1, adapter))?.encode()
}

impl Simulator {
    /// Compiles a component or a core module, and checks its imports and its contract version.
    pub(crate) fn compile(&self, kind: PluginKind, file: &str, bytes: &[u8]) -> Result<Plugin, String> {
        if !bytes.starts_with(b"\0asm") {
            return Err(format!("{file} is not WebAssembly"));
        }
        let is_marked = custom_section(bytes, RUNTIME_SECTION).is_some();
        let encoded;
        let bytes = if bytes.starts_with(CORE_MODULE_HEADER) {
            encoded = encode(bytes).map_err(|error| {
                format!("{file} is a core module that cannot be made a component: {}", short_message(&error))
            })?;
            &encoded
        } else {
            bytes
        };
        let component = self.component(file, bytes, matches!(kind, PluginKind::Layer));
        let component = component.map_err(|error| kind.mismatch_message(file, &error))?;

        let (engine, shape) = (component.engine(), component.component_type());
        let imports: Vec<_> = shape.imports(engine).map(|(name, _)| name).collect();
        let exports: Vec<_> = shape.exports(engine).map(|(name, _)| name).collect();
        let mut names = imports.iter().chain(&exports);
        if let Some(name) = names.find(|name| name.starts_with(CONTRACT) && !name.contains(CONTRACT_VERSION))
        {
            return Err(format!(
                "{file} is built on `{name}`, and this Bulwark knows only version 0.1 of the contract"
            ));
        }
        let is_given = |name: &str| kind.may_import(name) || (is_marked && name.starts_with(SOCKETS));
        let refused: Vec<_> = imports.into_iter().filter(|name| !is_given(name)).collect();
        if !refused.is_empty() {
            return Err(format!(
                "{file} asks for {}, which {} is not given",
                refused.join(", "),
                kind.name()
            ));
        }
        let is_program =
            !exports.contains(&"run") && exports.iter().any(|name| name.starts_with(PROGRAM_EXPORT));
        Ok(Plugin { component: component.clone(), is_program, has_runtime: is_marked || is_program })
    }
}
