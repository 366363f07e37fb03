//! A connection to the controller that can be cut as a network is: silently.

use std::io;
use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

pub struct Cable {
    pub address: SocketAddr,
    cut: watch::Sender<bool>,
}

impl Cable {
    pub async fn to(controller: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let cable = Self { address: listener.local_addr()?, cut: watch::Sender::new(false) };
        let cut = cable.cut.subscribe();
        tokio::spawn(async move {
            while let Ok((worker, _)) = listener.accept().await {
                tokio::spawn(carry(worker, controller, cut.clone()));
            }
        });
        Ok(cable)
    }

    pub fn set_cut(&self, cut: bool) {
        self.cut.send_replace(cut);
    }
}

async fn carry(
    mut worker: TcpStream,
    controller: SocketAddr,
    mut cut: watch::Receiver<bool>,
) -> io::Result<()> {
    let mut controller = TcpStream::connect(controller).await?;
    tokio::select! {
        biased;
        _ = cut.wait_for(|cut| *cut) => {}
        _ = tokio::io::copy_bidirectional(&mut worker, &mut controller) => return Ok(()),
    }
    // Both ends stay open and hear nothing, until the cable is mended.
    _ = cut.wait_for(|cut| !*cut).await;
    Ok(())
}
