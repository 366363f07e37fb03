//! The least that a confirmed stop can cost: one `fdatasync`, a byte to each socket, and a byte back.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;

use crate::process::{folder_on_disk, free_address};

/// Prints its address. The first connection is the operator's, who asks for one durable write, or for
/// a second that stands for the verdict's.
pub fn serve(listeners: usize) -> anyhow::Result<()> {
    let ledger = tempfile::tempfile_in(folder_on_disk()?)?;
    let listener: TcpListener = killcord_controller::listen(free_address()?)?.into_std()?;
    listener.set_nonblocking(false)?;
    println!("{}", listener.local_addr()?);
    let accept = || -> std::io::Result<TcpStream> {
        let (stream, _) = listener.accept()?;
        stream.set_nodelay(true).map(|()| stream)
    };
    let mut operator = accept()?;
    let mut workers = (0..listeners).map(|_| accept()).collect::<Result<Vec<_>, _>>()?;
    // In place, so that no metadata has to be synced.
    let write = || ledger.write_all_at(&[1], 0).and_then(|()| ledger.sync_data());
    let mut writes = [0];
    while operator.read(&mut writes)? == 1 {
        write()?;
        workers.iter_mut().try_for_each(|worker| worker.write_all(&[1]))?;
        workers.iter_mut().try_for_each(|worker| worker.read_exact(&mut [0]))?;
        if writes == [2] {
            write()?;
        }
        operator.write_all(&[1])?;
    }
    Ok(())
}
