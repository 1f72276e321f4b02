//! The one page that is both the dashboard and `report.html`. Its sources are in `web/`.

use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use sha2::{Digest, Sha256};

macro_rules! sources {
    ($($name:literal),*) => { [$(include_str!(concat!("../web/", $name))),*] };
}

static STYLE: LazyLock<String> =
    LazyLock::new(|| sources!("base.css", "runs.css", "trial.css").concat().replace('\r', ""));

/// All modules as one script, each after those it needs at load time. An import must fit on one line.
static SCRIPT: LazyLock<String> = LazyLock::new(|| {
    let modules = sources!(
        "dom.js",
        "format.js",
        "api.js",
        "charts.js",
        "grid.js",
        "documents.js",
        "waterfall.js",
        "trial.js",
        "scorecard.js",
        "loop.js",
        "findings.js",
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

/// Renders the page. Given a run, it embeds that run and needs no server.
pub fn page(run: Option<&Value>) -> String {
    let data = run.unwrap_or(&Value::Null).to_string().replace('<', "\\u003c");
    format!(
        include_str!("../web/page.html"),
        policy = *CONTENT_SECURITY_POLICY,
        style = *STYLE,
        script = *SCRIPT,
        data = data
    )
}
