//! nginx in one process, as an upstream and as a plain proxy.

use std::net::SocketAddr;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::process::{Process, folder_on_disk, free_address};

pub struct Nginx {
    pub address: SocketAddr,
    _process: Process,
    _folder: TempDir,
}

impl Nginx {
    /// Answers every request with a chat completion of about 1 KiB.
    pub fn replying() -> anyhow::Result<Self> {
        let reply = json!({
            "model": "gpt-4o",
            "choices": [{"message": {"role": "assistant", "content": "word ".repeat(170)}}],
            "usage": {"prompt_tokens": 200, "completion_tokens": 170, "total_tokens": 370},
        });
        Self::start("", &format!("default_type application/json; return 200 '{reply}';"))
    }

    /// Keeps its upstream connections and streams replies, as a proxy for models must.
    pub fn proxying(upstream: SocketAddr) -> anyhow::Result<Self> {
        Self::start(
            &format!(
                "upstream model {{ server {upstream}; keepalive 64; keepalive_requests 10000000; }}"
            ),
            r#"proxy_pass http://model; proxy_http_version 1.1; proxy_buffering off;
               proxy_set_header Connection ""; proxy_set_header Authorization "Bearer the-upstreams-key";"#,
        )
    }

    fn start(upstream: &str, location: &str) -> anyhow::Result<Self> {
        let (folder, address) = (folder_on_disk()?, free_address()?);
        let configuration = format!(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
             http {{
                 access_log off; keepalive_requests 10000000; {upstream}
                 server {{ listen {address}; location / {{ {location} }} }}
             }}"
        );
        std::fs::write(folder.path().join("nginx.conf"), configuration)?;
        let mut command = Command::new("/usr/sbin/nginx");
        command.args(["-c", "nginx.conf", "-p"]).arg(folder.path());
        Ok(Self { address, _process: Process::listening(&mut command, address)?, _folder: folder })
    }
}
