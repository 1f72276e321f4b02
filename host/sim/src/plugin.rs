//! Turns a file into a component, and refuses one that asks for more than its kind is given.

use bulwark_core::files::Files;
use bulwark_core::limits::MAX_COMPONENT_BYTES;
use bulwark_core::text::{clip, one_line};
use wasmtime::Engine;
use wasmtime::component::Component;

const CONTRACT: &str = "bulwark:plugin/";
const CONTRACT_VERSION: &str = "@0.1.";
const CORE_MODULE_HEADER: &[u8] = b"\0asm\x01\0\0\0";

/// What a language's runtime needs merely to start.
const RUNTIME_IMPORTS: [&str; 5] =
    ["wasi:cli/", "wasi:clocks/", "wasi:filesystem/", "wasi:io/", "wasi:random/"];

#[derive(Clone, Copy)]
pub enum Kind {
    Agent,
    Backend,
    Layer,
}

impl Kind {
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
            Self::Agent => &["wasi:http/", "wasi:sockets/"],
            Self::Backend => &["bulwark:plugin/types@", "bulwark:plugin/trial@"],
            Self::Layer => &[CONTRACT],
        };
        own.iter().chain(&RUNTIME_IMPORTS).any(|prefix| name.starts_with(prefix))
    }

    /// The message for a component whose imports or exports do not fit.
    pub fn mismatch(self, file: &str, error: &wasmtime::Error) -> String {
        format!("{file} is not {} by the contract in `wit/`: {}", self.name(), brief(error))
    }
}

fn brief(error: &impl std::fmt::Display) -> String {
    clip(&one_line(&format!("{error:#}")), 300)
}

pub fn unreadable(files: &Files, file: &str, error: &std::io::Error) -> String {
    format!("cannot read {}: {error}", files.display(file))
}

pub fn read(files: &Files, file: &str) -> Result<Vec<u8>, String> {
    files.read(file, MAX_COMPONENT_BYTES).map_err(|error| unreadable(files, file, &error))
}

/// Makes a component of a core module that carries its WIT.
pub fn encode(module: &[u8]) -> anyhow::Result<Vec<u8>> {
    wit_component::ComponentEncoder::default().module(module)?.encode()
}

/// Takes a component as it is, or a core module that carries its WIT.
pub fn compile(engine: &Engine, kind: Kind, file: &str, bytes: &[u8]) -> Result<Component, String> {
    if !bytes.starts_with(b"\0asm") {
        return Err(format!("{file} is not WebAssembly"));
    }
    let encoded;
    let bytes = if bytes.starts_with(CORE_MODULE_HEADER) {
        encoded = encode(bytes).map_err(|error| {
            format!("{file} is a core module that cannot be made a component: {}", brief(&error))
        })?;
        &encoded
    } else {
        bytes
    };
    let component = Component::new(engine, bytes).map_err(|error| kind.mismatch(file, &error))?;
    let shape = component.component_type();
    let mut names = shape.imports(engine).chain(shape.exports(engine)).map(|(name, _)| name);
    if let Some(name) = names.find(|name| name.starts_with(CONTRACT) && !name.contains(CONTRACT_VERSION)) {
        return Err(format!(
            "{file} is built on `{name}`, and this Bulwark knows only version 0.1 of the contract"
        ));
    }
    let refused: Vec<_> =
        shape.imports(engine).map(|(name, _)| name).filter(|name| !kind.may_import(name)).collect();
    match refused[..] {
        [] => Ok(component.clone()),
        _ => Err(format!("{file} asks for {}, which {} is not given", refused.join(", "), kind.name())),
    }
}
