//! A stop, from the request to the last worker's knowing and to the verdict, beside the peers.
//!
//! The systems take turns in rounds. They never run together, since Killcord's renewals would slow
//! the others.

mod audience;
pub mod floor;
mod subjects;

pub use self::subjects::{Round, Samples};
use crate::Effort;
use crate::peers::etcd::Cluster;
use crate::report::Report;
use crate::serve::Serve;

pub async fn measure(report: &mut Report, effort: Effort, sizes: &[usize]) -> anyhow::Result<()> {
    let usual: &[usize] = effort.pick(&[50, 1000], &[50, 1000, 10_000]);
    for &workers in if sizes.is_empty() { usual } else { sizes } {
        let round = Round { workers, stops: effort.pick(10, if workers > 1000 { 10 } else { 40 }) };
        let [
            mut floor,
            mut floor_of_two,
            mut embedded,
            mut redis,
            mut etcd,
            mut on_three,
            mut three,
            mut zones,
        ] = <[Samples; 8]>::default();
        for _ in 0..effort.pick(1, 4) {
            round.floor(1, &mut floor).await?;
            round.floor(2, &mut floor_of_two).await?;
            round.killcord(&Serve::start(None)?, &mut embedded).await?;
            round.redis(&mut redis).await?;
            round.etcd(&Cluster::start(1).await?, &mut etcd).await?;
            let cluster = Cluster::start(3).await?;
            round.killcord(&Serve::start(Some(&cluster))?, &mut on_three).await?;
            round.etcd(&cluster, &mut three).await?;
            if effort.pick(false, true) {
                drop(cluster);
                let cluster = Cluster::start(3).await?;
                round.killcord(&Serve::one_for_each_member(&cluster)?, &mut zones).await?;
            }
        }

        report.group(format!("A stop of {workers} workers"));
        let mut add = |name: &str, samples: Samples| {
            let knows = report.add(format!("{name}: the last knows"), "ms", samples.last_knows);
            let confirmed = (!samples.confirmed.is_empty())
                .then(|| report.add(format!("{name}: confirmed"), "ms", samples.confirmed));
            report.add(format!("{name}: the server's memory"), "MiB", samples.resident_mib);
            (knows, confirmed.unwrap_or(knows))
        };
        let (_, floor) = add("floor", floor);
        let (_, floor_of_two) = add("floor with two writes", floor_of_two);
        let (last_knows, embedded) = add("Killcord, embedded", embedded);
        let (redis, _) = add("Redis publish", redis);
        let (etcd, _) = add("etcd watch, one member", etcd);
        let (_, on_three) = add("Killcord, on three members", on_three);
        let (three, _) = add("etcd watch, three members", three);
        if !zones.confirmed.is_empty() {
            add("Killcord, three controllers", zones);
        }

        let verdict = format!("`stopped` of {workers} workers");
        report.target(format!("the last of {workers} knows, over Redis"), last_knows / redis, 1.25);
        if workers < 1000 {
            report.target(
                format!("{verdict}, over the floor with two writes"),
                embedded / floor_of_two,
                1.5,
            );
        } else {
            report.target(format!("{verdict}, over the floor with answers"), embedded / floor, 1.5);
            report.target(format!("{verdict}, over an etcd watch"), embedded / etcd, 1.0);
        }
        if workers == 1000 {
            report.target(
                format!("{verdict} on three members, over a watch on them"),
                on_three / three,
                1.0,
            );
        }
    }
    Ok(())
}
