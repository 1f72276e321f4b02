//! A minimal HTTP client that sends one request over a loopback connection.

use anyhow::Result;
use bulwark_common::http::Request;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

/// Sends the request over `stream`. Dropping the future, or the response, closes the connection.
pub async fn send(stream: TcpStream, host: &str, request: &Request) -> Result<http::Response<Incoming>> {
    let mut message = http::Request::builder()
        .method(request.method.as_str())
        .uri(&request.path)
        .body(Full::new(request.body.clone()))?;
    *message.headers_mut() = request.headers.to_map();
    message.headers_mut().insert(http::header::HOST, host.parse()?);
    stream.set_nodelay(true)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(message).await?)
}
