use std::fs;
use std::path::Path;

use bulwark_common::files::Files;
use bulwark_common::temp::TempFolder;
use bulwark_core::build_spec::{BuildSpec, Kind, Language};
use bulwark_manifest::build_specs;

use crate::job::{BuildJob, BuildOutput, read_component, real_path};
use crate::stamp::{append_stamp, relative_path};
use crate::{ComponentBuilder, check_sources, command, stale_reason, vendor};

const EMPTY_MODULE: &[u8] = b"\0asm\x01\0\0\0";
const MANIFEST: &str = r#"
name = "t"
agent.component = "agent.wasm"
builds = [{ component = "agent.wasm", command = ["cc", "{out}"], sources = ["src"] }]
"#;

/// A target whose agent is built from the folder `src`.
struct Project(TempFolder);

impl Project {
    fn new() -> Self {
        let project = Self(TempFolder::new("test").unwrap());
        fs::create_dir(project.path().join("src")).unwrap();
        project.write("bulwark.toml", MANIFEST);
        project.write("src/a.c", "one\n");
        project.write("src/b.c", "two\n");
        project
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, file: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path().join(file), bytes).unwrap();
    }

    fn builder(&self) -> ComponentBuilder {
        ComponentBuilder { tools: self.path().join("tools"), log: |_| {} }
    }

    fn spec(&self) -> BuildSpec {
        build_specs(&Files::open(self.path()).unwrap()).unwrap().remove(0)
    }

    /// Writes an empty module with the stamp that a build would give it.
    fn stamped(self) -> Self {
        let builder = self.builder();
        let job = BuildJob::new(&builder, self.path(), Kind::Agent).unwrap();
        let inputs = command::source_files(&job.folder, &["src".into()]);
        let mut built = BuildOutput { bytes: EMPTY_MODULE.into(), inputs, warnings: Vec::new() };
        append_stamp(&job, &self.spec(), &mut built).unwrap();
        self.write("agent.wasm", built.bytes);
        self
    }

    fn stale_reason(&self) -> Option<String> {
        stale_reason(&Files::open(self.path()).unwrap(), &self.spec())
    }
}

#[test]
fn a_component_with_no_stamp_is_stale() {
    let project = Project::new();
    assert_eq!(project.stale_reason().unwrap(), "has not been built");
    project.write("agent.wasm", EMPTY_MODULE);
    assert_eq!(
        project.stale_reason().unwrap(),
        "was not made by `bulwark build`, so its sources are unknown"
    );
}

#[test]
fn a_stamp_survives_new_line_endings_but_no_other_change() {
    let project = Project::new().stamped();
    project.write("src/a.c", "one\r\n");
    assert_eq!(project.stale_reason(), None);
    project.write("src/c.c", "three\n");
    assert_eq!(project.stale_reason().unwrap(), "is stale: src/c.c is new");
    fs::remove_file(project.path().join("src/b.c")).unwrap();
    assert_eq!(project.stale_reason().unwrap(), "is stale: src/b.c is gone");
    project.write("src/a.c", "other\n");
    assert_eq!(project.stale_reason().unwrap(), "is stale: src/a.c has changed");
    project.write("bulwark.toml", MANIFEST.replace("\"cc\"", "\"zig\""));
    assert_eq!(project.stale_reason().unwrap(), "was built before its [[builds]] table changed");
}

#[test]
fn a_target_that_is_shared_without_its_sources_is_not_stale_but_cannot_be_built() {
    let project = Project::new().stamped();
    fs::remove_dir_all(project.path().join("src")).unwrap();
    assert_eq!(project.stale_reason(), None);
    assert_eq!(check_sources(project.path(), &project.spec()).unwrap_err().message, "src does not exist");
}

#[test]
fn a_source_is_named_by_its_path_from_the_target() {
    let project = Project::new();
    let root = real_path(project.path()).unwrap();
    assert_eq!(relative_path(&root, &root.join("src/../src/a.c")), "src/a.c");
    assert_eq!(relative_path(&root.join("src"), &root.join("bulwark.toml")), "../bulwark.toml");
}

#[test]
fn an_output_must_be_webassembly() {
    let project = Project::new();
    let refusal = |file: &str| read_component(&project.path().join(file)).unwrap_err().message;
    assert_eq!(refusal("absent.wasm"), "the build's output is missing");
    assert_eq!(refusal("src/a.c"), "the build's output is not WebAssembly");
}

#[test]
fn a_toolchain_is_installed_until_that_has_succeeded() {
    let project = Project::new();
    let builder = project.builder();
    let install = |folder: &Path| Ok(fs::create_dir(folder)?);
    let fail = |folder: &Path| install(folder).and(Err(anyhow::anyhow!("no network")));
    assert!(builder.ensure_installed("zig", "Zig", fail).is_err());
    assert!(!builder.is_installed("zig"));
    assert_eq!(builder.ensure_installed("zig", "Zig", install).unwrap(), builder.tools.join("zig"));
    assert!(builder.ensure_installed("zig", "Zig", fail).is_ok());
}

#[test]
fn a_vendored_sdk_stands_alone_and_has_no_builder() {
    let text = |language, path: &str| {
        let mut files = vendor::sdk_files(language).into_iter();
        files.find(|(name, _)| name.starts_with(&format!(".bulwark-sdk/{path}"))).map(|(_, text)| text)
    };
    let manifest = text(Language::Rust, "rust/Cargo.toml").unwrap();
    assert!(manifest.ends_with("[workspace]\n") && !manifest.contains("workspace = true"), "{manifest}");
    assert!(text(Language::Rust, "wit/layer.wit").is_some());
    assert!(text(Language::TypeScript, "typescript/package.json").unwrap().contains(r#""prepare": "tsc""#));
    assert_eq!(text(Language::TypeScript, "typescript/src/builder/"), None);
    assert!(text(Language::Python, "python/pyproject.toml").is_some());
    assert_eq!(text(Language::Python, "python/bulwark/_builder"), None);
}
