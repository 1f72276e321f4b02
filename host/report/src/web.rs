//! The one page that is both the dashboard and `report.html`. Its sources are in `web/`.

use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

macro_rules! sources {
    ($($name:literal),*) => { [$(include_str!(concat!("../web/", $name))),*] };
}

static STYLE: LazyLock<String> =
    LazyLock::new(|| sources!("base.css", "runs.css", "trial.css").concat().replace('\r', ""));

/// All modules as one script, each after those it needs at load time. An import must fit on one line.
static SCRIPT: LazyLock<String> = LazyLock::new(|| {
    let modules = sources!(
        "api.js",
        "dom.js",
        "format.js",
        "charts.js",
        "grid.js",
        "documents.js",
        "waterfall.js",
        "trial.js",
        "compare.js",
        "scorecard.js",
        "loop.js",
        "findings.js",
        "notices.js",
        "files.js",
        "start.js",
        "run.js",
        "history.js",
        "launch.js",
        "cases.js",
        "main.js"
    );
    let lines = modules.iter().flat_map(|module| module.lines()).filter(|line| !line.starts_with("import "));
    lines.flat_map(|line| [line.strip_prefix("export ").unwrap_or(line), "\n"]).collect()
});

/// The content security policy: nothing runs or loads but the page itself.
pub static CONTENT_SECURITY_POLICY: LazyLock<String> = LazyLock::new(|| {
    let [script, style] = [&*SCRIPT, &*STYLE].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
    format!(
        "default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'"
    )
});

/// Renders the dashboard's page. A public one leaves out what only the server's owner can use.
pub fn dashboard(is_public: bool) -> String {
    page(json!({"public": is_public}))
}

/// Renders `report.html`, which holds its run and needs no server.
pub fn report(run: &Value) -> String {
    page(json!({"run": run}))
}

fn page(data: Value) -> String {
    let data = data.to_string().replace('<', "\\u003c");
    format!(
        include_str!("../web/page.html"),
        policy = *CONTENT_SECURITY_POLICY,
        style = *STYLE,
        script = *SCRIPT,
        data = data
    )
}
