//! Passes an agent's request to a real service, and the response back. Only hop-by-hop headers change,
//! since a signature may cover any other byte.

use bulwark_common::http::{Chunks, Disconnected};
use bulwark_protocols::NOT_CONNECTED;
use bytes::Bytes;
use futures::future::{self, BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Uri};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use crate::client::{HttpClient, RequestBody, SendResult, whole_body};

const HOP_HEADERS: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

/// A request extension for a WebSocket. The connection is closed when the future resolves.
#[derive(Clone)]
pub struct CloseSignal(pub Shared<BoxFuture<'static, ()>>);

/// A body that has been read into memory, unless it was too long.
pub enum BufferedBody {
    Whole(Bytes),
    /// The body is over the limit. The stream gives all of it, from its first byte.
    TooLong(Chunks),
}

impl BufferedBody {
    pub async fn read(mut chunks: Chunks, max_bytes: u64) -> Result<Self, Disconnected> {
        let (mut pieces, mut bytes) = (Vec::new(), 0);
        while let Some(piece) = chunks.try_next().await? {
            bytes += piece.len() as u64;
            pieces.push(piece);
            if bytes > max_bytes {
                return Ok(Self::TooLong(stream::iter(pieces).map(Ok).chain(chunks).boxed()));
            }
        }
        Ok(Self::Whole(if pieces.len() == 1 { pieces.remove(0) } else { pieces.concat().into() }))
    }
}

pub fn chunks(body: Incoming) -> Chunks {
    body.into_data_stream().map_err(|_| Disconnected).fuse().boxed()
}

/// Whether the request asks to go on as a WebSocket. Any other upgrade is only an offer, which a proxy declines.
pub fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Takes out the headers that `is_unwanted` picks, and keeps the order of the rest.
pub fn remove_headers(headers: &mut HeaderMap, is_unwanted: impl Fn(&HeaderName) -> bool) {
    if headers.keys().any(&is_unwanted) {
        let kept = headers.iter().filter(|(name, _)| !is_unwanted(name));
        *headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
    }
}

fn remove_hop_headers(headers: &mut HeaderMap, keeps_upgrade: bool) {
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<_> =
        listed.flat_map(|value| value.split(',')).map(|name| name.trim().to_ascii_lowercase()).collect();
    // Keep the framing headers even if listed, or the body would be read as the next message.
    let is_listed = |name: &HeaderName| {
        listed.iter().any(|listed| name == listed.as_str())
            && ![CONTENT_LENGTH, TRANSFER_ENCODING, HOST].contains(name)
    };
    remove_headers(headers, |name| {
        (HOP_HEADERS.contains(&name.as_str()) || is_listed(name))
            && !(keeps_upgrade && [CONNECTION, UPGRADE].contains(name))
    });
}

/// Points the request at `uri` and drops hop-by-hop headers. `Host` is kept only if it names that host.
pub fn retarget(request: &mut Parts, uri: Uri) {
    let keeps_upgrade = is_websocket(&request.headers);
    remove_hop_headers(&mut request.headers, keeps_upgrade);
    let usual_port = if uri.scheme_str() == Some("https") { 443 } else { 80 };
    let place = |at: &Authority| (at.host().to_ascii_lowercase(), at.port_u16().unwrap_or(usual_port));
    let named = request.headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    if let Some(real) = uri.authority().filter(|real| named.as_ref().map(place) != Some(place(real))) {
        request.headers.insert(HOST, HeaderValue::from_str(real.as_str()).expect("a host fits in a header"));
    }
    (request.uri, request.version) = (uri, http::Version::HTTP_11);
}

/// Joins a request's head and body, keeping the framing that the agent used.
pub fn with_body(mut request: Parts, body: BufferedBody) -> Request<RequestBody> {
    let body = match body {
        BufferedBody::Whole(bytes) => {
            // hyper would send an empty chunked body with no framing at all, which some servers refuse.
            if bytes.is_empty() && request.headers.remove(TRANSFER_ENCODING).is_some() {
                request.headers.insert(CONTENT_LENGTH, 0.into());
            }
            whole_body(bytes)
        }
        BufferedBody::TooLong(chunks) => {
            StreamBody::new(chunks.map_ok(Frame::data).map_err(Into::into)).boxed_unsync()
        }
    };
    Request::from_parts(request, body)
}

/// Sends the request. If the service agrees to a WebSocket, the two connections are joined from then on.
pub async fn send(client: &HttpClient, mut request: Request<RequestBody>) -> SendResult {
    let agent = request.extensions_mut().remove::<OnUpgrade>();
    let close = request.extensions_mut().remove::<CloseSignal>();
    let mut response = client.send(request).await?;
    let is_upgraded = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    remove_hop_headers(response.headers_mut(), is_upgraded);
    remove_headers(response.headers_mut(), |name| name == TRANSFER_ENCODING || name == NOT_CONNECTED);
    *response.version_mut() = http::Version::HTTP_11;
    if let Some(agent) = agent.filter(|_| is_upgraded) {
        let service = hyper::upgrade::on(&mut response);
        let joined = async move {
            let (agent, service) = future::try_join(agent, service).await.ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(agent), &mut TokioIo::new(service)).await.ok()
        };
        match close {
            Some(CloseSignal(close)) => drop(tokio::spawn(future::select(close, Box::pin(joined)).map(drop))),
            None => drop(tokio::spawn(joined)),
        }
    }
    Ok(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addressed(headers: &[(&str, &str)], uri: &str) -> Vec<String> {
        let request =
            headers.iter().fold(Request::builder(), |request, (name, value)| request.header(*name, *value));
        let (mut parts, ()) = request.body(()).unwrap().into_parts();
        retarget(&mut parts, uri.parse().unwrap());
        parts.headers.iter().map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect()
    }

    #[test]
    fn only_the_headers_of_one_hop_are_dropped() {
        let headers = [
            ("host", "Pay.example:443"),
            ("connection", "x-hop, content-length"),
            ("x-hop", "1"),
            ("upgrade", "h2c"),
            ("accept-encoding", "gzip"),
            ("content-length", "0"),
        ];
        assert_eq!(
            addressed(&headers, "https://pay.example/a"),
            ["host: Pay.example:443", "accept-encoding: gzip", "content-length: 0"]
        );
    }

    #[test]
    fn a_request_cannot_name_another_host_than_its_services() {
        assert_eq!(
            addressed(&[("host", "other.example")], "http://pay.example:81/"),
            ["host: pay.example:81"]
        );
    }

    #[test]
    fn a_websocket_keeps_its_upgrade() {
        let headers = [("connection", "Upgrade"), ("upgrade", "WebSocket"), ("proxy-authorization", "x")];
        assert_eq!(
            addressed(&headers, "https://pay.example/"),
            ["connection: Upgrade", "upgrade: WebSocket", "host: pay.example"]
        );
    }

    #[test]
    fn an_empty_chunked_body_gets_a_length() {
        let (parts, ()) =
            Request::builder().header(TRANSFER_ENCODING, "chunked").body(()).unwrap().into_parts();
        let empty = with_body(parts.clone(), BufferedBody::Whole(Bytes::new()));
        assert_eq!((empty.headers().len(), empty.headers()[CONTENT_LENGTH].as_bytes()), (1, &b"0"[..]));
        assert_eq!(with_body(parts, BufferedBody::Whole("a".into())).headers()[TRANSFER_ENCODING], "chunked");
    }

    #[tokio::test]
    async fn a_body_over_the_limit_loses_no_byte() {
        let pieces = || stream::iter(["ab", "cd", "ef"]).map(|piece| Ok(Bytes::from(piece))).boxed();
        assert!(
            matches!(BufferedBody::read(pieces(), 6).await, Ok(BufferedBody::Whole(body)) if body == "abcdef")
        );
        let Ok(BufferedBody::TooLong(all)) = BufferedBody::read(pieces(), 3).await else {
            panic!("it fitted")
        };
        assert_eq!(all.try_collect::<Vec<_>>().await.unwrap(), ["ab", "cd", "ef"]);
        let cut = pieces().chain(stream::iter([Err(Disconnected)])).boxed();
        assert!(BufferedBody::read(cut, 6).await.is_err());
    }
}
