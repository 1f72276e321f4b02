//! Implements `wasi:http` for a component agent, by sending its requests into the trial.

use std::time::Duration;

use bulwark_common::http::Chunks;
use bulwark_common::limits::MAX_HEADER_BYTES;
use futures::{StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use wasmtime_wasi_http::{
    Error, RequestOptions, WasiBody, WasiHttpCtx, WasiHttpCtxView, WasiHttpHooks, WasiHttpView,
};

use super::Port;
use crate::sandbox::Sandbox;

pub struct Http {
    context: WasiHttpCtx,
    port: Port,
}

impl Http {
    pub fn new(port: Port) -> Self {
        let mut context = WasiHttpCtx::new();
        context.set_field_size_limit(MAX_HEADER_BYTES);
        Self { context, port }
    }
}

impl WasiHttpView for Sandbox<Http> {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView { ctx: &mut self.own.context, table: &mut self.table, hooks: &mut self.own.port }
    }
}

type Io = Box<dyn Future<Output = Result<(), Error>> + Send>;

/// Sends requests into the trial. Connecting is instant, so WASI's connect timeout is ignored.
impl WasiHttpHooks for Port {
    fn send_request(
        &mut self,
        request: http::Request<WasiBody>,
        options: Option<RequestOptions>,
        _: Io,
    ) -> Box<dyn Future<Output = Result<(http::Response<WasiBody>, Io), Error>> + Send> {
        let options = options.unwrap_or_default();
        let service = self.target().service_at(request.method().as_str(), request.uri());
        let pending = self.send(service, request);
        Box::new(async move {
            let broken =
                |_| if service.is_some() { Error::ConnectionTerminated } else { Error::HttpRequestDenied };
            let response = within(options.first_byte_timeout, pending).await?.map_err(broken)?;
            let response =
                response.into_http().map(|chunks| wasi_body(chunks, options.between_bytes_timeout));
            Ok((response, Box::new(async { Ok(()) }) as Io))
        })
    }
}

async fn within<T>(limit: Option<Duration>, work: impl Future<Output = T>) -> Result<T, Error> {
    match limit {
        Some(limit) => tokio::time::timeout(limit, work).await.map_err(|_| Error::ConnectionReadTimeout),
        None => Ok(work.await),
    }
}

fn wasi_body(chunks: Chunks, between_bytes: Option<Duration>) -> WasiBody {
    let frames = stream::try_unfold(chunks, move |mut chunks| async move {
        let chunk = within(between_bytes, chunks.next())
            .await?
            .transpose()
            .map_err(|_| Error::ConnectionTerminated)?;
        Ok(chunk.map(|chunk| (Frame::data(chunk), chunks)))
    });
    StreamBody::new(frames).boxed_unsync()
}
