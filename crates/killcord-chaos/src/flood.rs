//! Eight senders that stop one job after another, as fast as a controller takes them.

use std::fs::{self, File};
use std::process::Child;
use std::time::Duration;

use anyhow::ensure;
use killcord_proto::api::Status;
use killcord_proto::store::verdict::VerdictState;

use crate::eventually;
use crate::zones::{self, TOKEN, controller_url, etcdctl, killcord};

/// Keeps a long run's floods within the members' small quota.
const MOST_STOPS: usize = 2000;

pub struct Flood(Child);

impl Flood {
    pub fn start(zone: usize, lasts: Duration) -> anyhow::Result<Self> {
        let request = |job| {
            format!(
                "url = {}/v1/stops\noauth2-bearer = {TOKEN}\ndata = {{\"scope\":\"jobs/{job}\"}}\n\
                 output = /dev/null\nwrite-out = \"%{{http_code}}\\n\"\n",
                controller_url(zone)
            )
        };
        fs::write("flood", (0..MOST_STOPS).map(request).collect::<Vec<_>>().join("next\n"))?;
        let arguments = format!(
            "{} stdbuf -oL curl --no-progress-meter --parallel --parallel-max 8 -K flood",
            lasts.as_secs_f64()
        );
        let mut curl = zones::command("timeout");
        Ok(Self(curl.args(arguments.split(' ')).stdout(File::create("flooded")?).spawn()?))
    }

    /// Returns how many stops were placed, once the last of them is proved.
    pub fn finish(&mut self) -> anyhow::Result<usize> {
        self.0.wait()?;
        let replies = fs::read_to_string("flooded")?;
        let placed = replies.lines().filter(|status| ["200", "202"].contains(status)).count();
        ensure!(
            placed > 0 && placed == replies.lines().count(),
            "the flood was refused: {replies}"
        );
        eventually("the flood's last verdicts", || {
            let status: Status =
                serde_json::from_slice(&killcord("status jobs").output().ok()?.stdout).ok()?;
            status.stops.iter().all(|stop| stop.state == VerdictState::Stopped).then_some(())
        })?;
        let read: serde_json::Value = serde_json::from_str(&etcdctl("get none -w json")?)?;
        etcdctl(&format!("compact {}", read["header"]["revision"]))?;
        Ok(placed)
    }
}
