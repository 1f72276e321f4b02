//! `init` from templates, `schema` and `completions`. The heavier suites build every template.

use std::fs;

use bulwark_testkit::{Scratch, repository};

use crate::{bulwark, command, everything_in, finish, items, names};

#[test]
fn a_new_project_names_no_checkout_and_says_what_it_lacks() {
    for (lang, need) in [("rust", "cargo"), ("typescript", "node"), ("python", "python3")] {
        let folder = Scratch::empty();
        let result =
            bulwark(&folder, &format!("init --json --lang {lang} --target Mail&Co")).expect(0).json();
        assert_eq!(result["next"][0], "bulwark build --target 'Mail&Co'");
        assert!(folder.read("Mail&Co/bulwark.toml").contains("name = \"mail-co\""));
        let text = everything_in(folder.path());
        assert!(
            !text.contains(repository().canonicalize().unwrap().to_str().unwrap())
                && !text.contains("{{name}}")
        );

        let bare = |arguments| {
            finish(command(&folder, arguments).env("PATH", "").env("BULWARK_CACHE_DIR", folder.path()))
        };
        let said = bare("build --target Mail&Co").expect(2).stderr;
        assert!(said.contains(&format!("this build needs {need}")) && said.contains("hint:"), "{said}");
        let checkup = bare("doctor --json --target Mail&Co").expect(1).json();
        assert!(
            items(&checkup["checks"])
                .any(|check| check["name"] == need && check["needed"] == true && check["mend"].is_string())
        );
    }
}

#[test]
fn init_replaces_nothing_of_the_users() {
    let folder = Scratch::empty();
    folder.write("agent.py", "mine");
    folder.write(".gitignore", "secrets");
    assert!(
        bulwark(&folder, "init --lang python")
            .expect(2)
            .stderr
            .contains("agent.py exists, so nothing was written")
    );
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);

    bulwark(&folder, "init --lang rust").expect(0);
    assert!(folder.read(".gitignore").starts_with("secrets\n") && folder.read("agent.py") == "mine");
    let manifest = folder.read("bulwark.toml");
    bulwark(&folder, "init --lang rust --kind pack").expect(0);
    let added = "\n[[builds]]\ncomponent = \"faults/pack.wasm\"\nfrom = \"pack/Cargo.toml\"\n";
    assert_eq!(folder.read("bulwark.toml"), manifest + added);
    bulwark(&folder, "init --lang rust --kind pack").expect(2);
    assert!(
        bulwark(&folder, "init --lang python --kind pack")
            .expect(2)
            .stderr
            .contains("builds faults/pack.wasm already")
    );
    assert!(
        bulwark(&folder, "init --lang typescript --kind sdk")
            .expect(0)
            .stdout
            .contains("npm install ./.bulwark-sdk")
    );
    assert!(folder.read(".gitignore").contains("/typescript/dist/"));
}

#[test]
fn a_pack_and_a_playbook_in_toml_suit_any_target() {
    let folder = Scratch::empty();
    bulwark(&folder, "init --kind pack").expect(0);
    bulwark(&folder, "init --kind playbook").expect(0);
    let listed = bulwark(&folder, "faults --json --target refundbot --pack faults --playbook playbooks")
        .expect(0)
        .json();
    assert!(names(&listed["faults"]).contains(&"gateway-gives-up"));
    assert!(listed["candidates"].to_string().contains("patient-model-retry"));
}

#[test]
fn flags_that_do_not_go_together_write_nothing() {
    for flags in [
        "",
        " --kind target",
        " --kind sdk",
        " --kind pack --lang typescript",
        " --lang rust --from-har x",
        " --lang native -- ls",
    ] {
        let folder = Scratch::empty();
        bulwark(&folder, &format!("init{flags}")).expect(2);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0, "{flags}");
    }
}

#[test]
fn the_published_schemas_are_current() {
    for name in ["manifest", "pack"] {
        let file = format!("docs/schema/{name}.schema.json");
        let printed = bulwark(&Scratch::empty(), &format!("schema {name}")).expect(0).stdout;
        assert!(
            fs::read_to_string(repository().join(&file)).unwrap() == printed,
            "run `bulwark schema {name} > {file}`"
        );
    }
}

#[test]
fn completions_offer_the_flags_and_nothing_hidden() {
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = bulwark(&Scratch::empty(), &format!("completions {shell}")).expect(0).stdout;
        assert!(script.contains("game-day") && !script.contains("__supervise"), "{shell}");
    }
}
