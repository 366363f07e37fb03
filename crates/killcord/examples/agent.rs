//! An agent that can be stopped. With `killcord serve` running:
//!
//! ```sh
//! cargo run -p killcord --example agent
//! killcord stop prod/billing    # or: pause prod, stop tools/email
//! ```

use std::time::Duration;

fn main() -> Result<(), killcord::Error> {
    let guard =
        killcord::Guard::builder("prod/billing/agent-7").watch("tools").connect_blocking()?;
    let email = guard.grant()?.derive("tools/email")?;
    for invoice in 1..=600 {
        // Waits out a pause or a lapse, and fails on a stop.
        email.allowed_blocking(None)?;
        // A stop is not `stopped` until this is dropped.
        if let Ok(_action) = email.begin("send-invoice") {
            println!("sending invoice {invoice}");
        }
        std::thread::sleep(Duration::from_secs(1));
    }
    Ok(())
}
