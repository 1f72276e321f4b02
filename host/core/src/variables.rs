//! The environment variables that a native agent inherits, and those that lead it to the proxy.

/// The variables that an agent inherits by default: enough to find its interpreter, and no keys.
pub const INHERITED_VARIABLES: [&str; 6] = ["PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR"];
pub const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];
pub const BYPASS_VARIABLES: [&str; 2] = ["NO_PROXY", "no_proxy"];
pub const CA_VARIABLES: [&str; 8] = [
    "BULWARK_CA_FILE",
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "HTTPLIB2_CA_CERTS",
];

/// Whether Bulwark sets this variable for every agent, to lead it to the proxy.
pub fn is_proxy_variable(name: &str) -> bool {
    PROXY_VARIABLES.iter().chain(&BYPASS_VARIABLES).chain(&CA_VARIABLES).any(|ours| *ours == name)
        || name.eq_ignore_ascii_case("ALL_PROXY")
}
