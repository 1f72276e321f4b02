//! Lets an isolated agent reach the ports that its manifest names in `sockets`.

use std::convert::Infallible;
use std::net::TcpListener;

use anyhow::Result;
use futures::future::join_all;

/// Passes each listener's connections on to the real port that it stands for. It ends only with an error.
pub async fn relay(relays: &[(TcpListener, u16)]) -> anyhow::Error {
    let serve = async |(socket, port): &(TcpListener, u16)| -> Result<Infallible> {
        let (socket, address) =
            (tokio::net::TcpListener::from_std(socket.try_clone()?)?, ("localhost", *port));
        loop {
            let mut agent = socket.accept().await?.0;
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut agent, &mut tokio::net::TcpStream::connect(address).await?)
                    .await
            });
        }
    };
    match join_all(relays.iter().map(serve)).await.into_iter().next() {
        Some(Err(error)) => error.context("cannot pass on the agent's connections"),
        None => std::future::pending().await,
    }
}
