//! `killcord notify test`.

use killcord_client::Client;

use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};

pub async fn test(client: &Client, out: Output) -> Outcome {
    let tested = client.test_notifications().await?;
    anyhow::ensure!(
        !tested.recipients.is_empty(),
        "the controller at {} has no recipients; start it with `--notify FILE`",
        client.address()
    );
    out.result(&tested, || {
        output::table(tested.recipients.iter().map(|it| {
            [
                it.name.clone(),
                it.error.as_ref().map_or("delivered".into(), |why| format!("failed: {why}")),
            ]
        }));
    });
    client.whoami().await?.warnings.iter().for_each(output::warning);
    Ok(if tested.recipients.iter().all(|it| it.error.is_none()) {
        Exit::Done
    } else {
        Exit::Failed
    })
}
