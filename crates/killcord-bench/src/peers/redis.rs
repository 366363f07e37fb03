//! A Redis server that syncs every write.

use std::net::SocketAddr;
use std::process::Command;

use redis::aio::{MultiplexedConnection, PubSub};
use tempfile::TempDir;

use crate::process::{Process, folder_on_disk, free_address};

pub const FLAG: &str = "stopped";

pub struct Redis {
    pub process: Process,
    pub address: SocketAddr,
    _folder: TempDir,
}

impl Redis {
    pub fn start() -> anyhow::Result<Self> {
        let (folder, address) = (folder_on_disk()?, free_address()?);
        let mut command = Command::new("redis-server");
        command.args(["--bind", &address.ip().to_string(), "--port", &address.port().to_string()]);
        command.args(["--appendonly", "yes", "--appendfsync", "always", "--save", ""]);
        command
            .args(["--maxclients", "10500", "--tcp-backlog", "4096", "--dir"])
            .arg(folder.path());
        Ok(Self { process: Process::listening(&mut command, address)?, address, _folder: folder })
    }
}

pub fn client(address: SocketAddr) -> redis::RedisResult<redis::Client> {
    redis::Client::open(format!("redis://{address}"))
}

pub async fn subscribe(address: SocketAddr) -> redis::RedisResult<PubSub> {
    let mut subscriber = client(address)?.get_async_pubsub().await?;
    subscriber.subscribe(FLAG).await?;
    Ok(subscriber)
}

/// Redis syncs the write before it sends anything to a subscriber.
pub async fn set_and_publish(connection: &mut MultiplexedConnection) -> redis::RedisResult<()> {
    redis::pipe().atomic().set(FLAG, 1).publish(FLAG, 1).exec_async(connection).await
}
