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
    command: Command,
    _folder: TempDir,
}

impl Redis {
    pub fn start() -> anyhow::Result<Self> {
        Self::with(&["--appendonly", "yes", "--appendfsync", "always", "--save", ""])
    }

    /// With no options it is as Redis ships, and saves a snapshot now and then.
    pub fn with(persistence: &[&str]) -> anyhow::Result<Self> {
        let (folder, address) = (folder_on_disk()?, free_address()?);
        let mut command = Command::new("redis-server");
        command.args(["--bind", &address.ip().to_string(), "--port", &address.port().to_string()]);
        command.args(persistence);
        command
            .args(["--maxclients", "10500", "--tcp-backlog", "4096", "--dir"])
            .arg(folder.path());
        Ok(Self {
            process: Process::listening(&mut command, address)?,
            address,
            command,
            _folder: folder,
        })
    }

    /// With SIGKILL.
    pub fn restart(&mut self) -> anyhow::Result<()> {
        self.process.kill();
        self.process = Process::listening(&mut self.command, self.address)?;
        Ok(())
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
