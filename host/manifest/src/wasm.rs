//! Reads the sections of a `.wasm` file, without compiling it.

use wasmparser::{Chunk, Parser, Payload};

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

/// Whether a core module exports `_start`, as a WASI command does.
pub fn exports_start(module: &[u8]) -> bool {
    sections(module).any(|section| match section {
        Payload::ExportSection(exports) => {
            exports.into_iter().map_while(Result::ok).any(|export| export.name == "_start")
        }
        _ => false,
    })
}

/// Whether a component exports an interface whose name starts with `prefix`.
pub fn exports_interface(component: &[u8], prefix: &str) -> bool {
    sections(component).any(|section| match section {
        Payload::ComponentExportSection(exports) => {
            exports.into_iter().map_while(Result::ok).any(|export| export.name.name.starts_with(prefix))
        }
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODULE: &[u8] = b"\0asm\x01\0\0\0";
    const COMPONENT: &[u8] = b"\0asm\x0d\0\x01\0";
    /// An import section with the function `f` of the module `env`.
    const IMPORTS: &[u8] = b"\x02\x09\x01\x03env\x01f\0\0";

    #[test]
    fn the_last_custom_section_of_a_name_wins() {
        let module = [MODULE, b"\0\x03\x01a1", b"\0\x03\x01a2", b"\0\x03\x01b3"].concat();
        assert_eq!(custom_section(&module, "a"), Some(&b"2"[..]));
        assert_eq!(custom_section(&module, "c"), None);
        assert_eq!(custom_section(b"not wasm", "a"), None);
    }

    #[test]
    fn a_module_inside_a_component_is_skipped() {
        let module = [MODULE, IMPORTS, b"\0\x03\x01a1"].concat();
        assert_eq!(Vec::from_iter(imported_modules(&module)), ["env"]);
        let component = [COMPONENT, &[1, module.len() as u8], &module, b"\0\x03\x01b2"].concat();
        assert_eq!(imported_modules(&component).count(), 0);
        assert_eq!(custom_section(&component, "a"), None);
        assert_eq!(custom_section(&component, "b"), Some(&b"2"[..]));
    }
}
