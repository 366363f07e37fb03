//! A restart, after which every worker needs a handshake before its lease ends.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::ensure;
use killcord_net::settings;
use tokio::time::sleep;

use super::Store;
use super::crowd::Crowd;
use crate::Effort;
use crate::fleet::LEASE;
use crate::process::folder_on_disk;
use crate::report::Report;
use crate::serve::Serve;

/// Each kind of key, how OpenSSL makes one, and the fleet that must not be held with it.
const KEYS: [(&str, &str, usize); 2] =
    [("P-256", "ec -pkeyopt ec_paramgen_curve:P-256", 5000), ("RSA-2048", "rsa:2048", 1000)];

/// `larger` are sizes of fleet to try besides, which have no target.
pub async fn measure(report: &mut Report, effort: Effort, larger: &[usize]) -> anyhow::Result<()> {
    for (key, how, target) in KEYS {
        let folder = folder_on_disk()?;
        make_certificate(folder.path(), how)?;
        let file = |name: &str| folder.path().join(name).display().to_string();
        let options = ["--tls-cert".into(), file("own.pem"), "--tls-key".into(), file("own.key")];
        let sizes = effort.pick(vec![target], vec![target / 10, target]);
        for (store, &workers) in Store::BOTH
            .into_iter()
            .flat_map(|it| sizes.iter().chain(larger).map(move |size| (it, size)))
        {
            let etcd = store.start().await?;
            let mut serve = Serve::with(etcd.as_ref(), &options)?;
            let (program, url) = (std::env::current_exe()?, format!("https://{}", serve.address));
            let command = || {
                let mut command = serve.client(&program);
                command.env(settings::URL, &url).env(settings::CA_FILE, file("ca.pem"));
                command
            };
            // One process has one thread for all its guards, whose handshakes would set the time.
            let mut halves =
                [Crowd::join_by(command(), workers / 2)?, Crowd::join_by(command(), workers / 2)?];
            sleep(Duration::from_secs(2)).await;
            serve.restart()?;
            sleep(LEASE + Duration::from_secs(2)).await;
            report.group(format!("A restart under {workers} workers with {key}, {store}"));
            report.add(
                "the controller's processor, over the next 7 s",
                "s",
                [serve.process.cpu_seconds()?],
            );
            let ends = [halves[0].end()?, halves[1].end()?];
            let (lapsed, least_margin) = (ends[0][0] + ends[1][0], ends[0][1].min(ends[1][1]));
            report.add("the least lease that any had left", "ms", [least_margin]);
            report.add("workers held", "", [lapsed]);
            if workers <= target {
                report.target(
                    format!("restart, {workers} workers, {key}, {store}: held"),
                    lapsed,
                    0.0,
                );
            }
        }
    }
    Ok(())
}

fn make_certificate(folder: &Path, key: &str) -> anyhow::Result<()> {
    let request = format!("openssl req -x509 -newkey {key} -nodes");
    let script = format!(
        "{request} -subj /CN=ca -keyout ca.key -out ca.pem
         {request} -subj /CN=controller -CA ca.pem -CAkey ca.key -keyout own.key -out own.pem \
             -addext subjectAltName=IP:127.0.0.2 -addext basicConstraints=CA:false"
    );
    let made = Command::new("sh").args(["-ec", &script]).current_dir(folder).output()?;
    ensure!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    Ok(())
}
