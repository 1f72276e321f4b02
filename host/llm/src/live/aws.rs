//! Signs a request to Bedrock with AWS's Signature Version 4, by the credentials in Bulwark's environment.

use bulwark_common::env;
use bulwark_common::http::Request;
use bulwark_redact::remember_secret;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::{digest, hmac};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b'/');

pub struct Credentials {
    id: String,
    secret: String,
    token: Option<String>,
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, bytes))
}

impl Credentials {
    /// Reads the usual variables, or names the one that is missing.
    pub fn from_env() -> Result<Self, String> {
        let needed = |name| env::var(name).ok_or_else(|| format!("{name} is not set"));
        let (id, secret) = (needed("AWS_ACCESS_KEY_ID")?, needed("AWS_SECRET_ACCESS_KEY")?);
        let token = env::var("AWS_SESSION_TOKEN");
        [&id, &secret].into_iter().chain(&token).for_each(|value| remember_secret(value));
        Ok(Self { id, secret, token })
    }

    /// Returns the headers that sign a request to `url`, at the present time. Bedrock's calls have no query.
    pub fn sign(&self, url: &url::Url, request: &Request, region: &str) -> Vec<(String, String)> {
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
        let host = &url[url::Position::BeforeHost..url::Position::AfterPort];
        let mut headers = vec![("host".to_owned(), host.to_owned()), ("x-amz-date".into(), time.clone())];
        headers.extend(self.token.iter().map(|token| ("x-amz-security-token".into(), token.clone())));
        let names = Vec::from_iter(headers.iter().map(|(name, _)| name.as_str())).join(";");
        let lines: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
        // The path is escaped a second time, as for every service but S3.
        let path = format!("{}{}", url.path().trim_end_matches('/'), request.path_and_query().0);
        let path = utf8_percent_encode(&path, ESCAPED);
        let canonical = format!("{}\n{path}\n\n{lines}\n{names}\n{}", request.method, sha256(&request.body));
        let scope = format!("{}/{region}/bedrock/aws4_request", &time[..8]);
        let signed = format!("{ALGORITHM}\n{time}\n{scope}\n{}", sha256(canonical.as_bytes()));
        let mac = |key: Vec<u8>, text: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
        };
        let signature = scope.split('/').chain([&*signed]).fold(format!("AWS4{}", self.secret).into(), mac);
        let authorization = format!(
            "{ALGORITHM} Credential={}/{scope}, SignedHeaders={names}, Signature={}",
            self.id,
            hex::encode(signature)
        );
        headers.push(("authorization".into(), authorization));
        headers
    }
}
