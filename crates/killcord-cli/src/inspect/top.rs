//! `killcord top`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::bail;
use killcord_client::{Client, ClientError};
use killcord_proto::api::{Busy, Top, TopQuery};
use killcord_proto::base::problem::Code;
use rustix::termios::tcgetwinsize;
use tokio::time::sleep;

use crate::args;
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};

const REFRESH: Duration = Duration::from_secs(2);
const HOME_AND_CLEAR: &str = "\x1b[H\x1b[J";
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// It goes on until it is interrupted, if it has a terminal to draw on.
pub async fn top(client: &Client, args: args::Top, out: Output) -> Outcome {
    let query = TopQuery {
        scope: args.scope.map(|scope| scope.to_string()),
        worker: None,
        limit: args.limit.or((!out.json).then_some(10)),
    };
    let first = match client.top(&query).await {
        Err(ClientError::Api(problem)) if problem.code == Code::NotFound => {
            bail!("this controller is too old to count activity; upgrade it")
        }
        first => first?,
    };
    if out.json || !io::stdout().is_terminal() {
        out.result(&first, || lines(&first, usize::MAX).iter().for_each(|it| _ = output::line(it)));
        return Ok(Exit::Done);
    }
    let mut latest: Result<_, ClientError> = Ok(first);
    loop {
        write!(io::stdout(), "{HOME_AND_CLEAR}").and_then(|()| io::stdout().flush())?;
        match latest {
            Ok(top) => fitted(&top).iter().for_each(|it| _ = output::line(it)),
            Err(error) if error.is_transient() => output::warning(error),
            Err(error) => return Err(error.into()),
        }
        sleep(REFRESH).await;
        latest = client.top(&query).await;
    }
}

/// One line, for a whole fleet or for what a stop would cover.
pub fn in_words(Busy { actions, running, rate, estimate, .. }: &Busy) -> String {
    let about = if *estimate { "about " } else { "" };
    format!(
        "{about}{running} running; {about}{actions} begun in the last minute, lately {rate:.1} a second"
    )
}

/// As many of the busiest as the terminal has room for. Long lines wrap, since a name has to be
/// whole to be stopped.
fn fitted(top: &Top) -> Vec<String> {
    let size = tcgetwinsize(io::stdout()).ok().filter(|it| it.ws_row > 0 && it.ws_col > 0);
    let (rows, columns) = size.map_or((24, 80), |it| (it.ws_row.into(), it.ws_col.into()));
    let height = |line: &String| line.chars().count().div_ceil(columns).max(1);
    let longest_first = (1..=rows).rev().map(|most| lines(top, most));
    let mut fitting = longest_first.filter(|lines| lines.iter().map(height).sum::<usize>() < rows);
    fitting.next().unwrap_or_else(|| lines(top, 1))
}

/// With `most` scopes, and as many workers.
fn lines(top: &Top, most: usize) -> Vec<String> {
    let Busy { refused, cut, .. } = top.total;
    let scopes = top.scopes.iter().take(most).map(|it| row(it.scope.to_string(), &it.busy));
    let rest = top.rest.iter().filter(|it| !it.scope.is_root()).take(most.min(2));
    let rest = rest.map(|it| row(format!("(others in {})", it.scope), &it.busy));
    let workers = top.workers.iter().take(most);
    let workers = workers.map(|it| row(format!("{} #{}", it.name, it.serial), &it.busy));
    let title = |title: &str, listed: usize, total: usize| match listed.min(most) {
        shown if shown < total => format!("{title} ({shown} of {total})"),
        _ => title.into(),
    };
    let parts = [
        (title("SCOPE", top.scopes.len(), top.scopes_total), Vec::from_iter(scopes.chain(rest))),
        (title("WORKER", top.workers.len(), top.workers_total), workers.collect()),
    ];
    let mut rows = Vec::new();
    for (title, part) in parts.into_iter().filter(|(_, part)| !part.is_empty()) {
        let heading = ["ACTIONS", "RATE", "RUNNING", "REFUSED", "CUT", "TREND", &title];
        rows.extend([Default::default(), heading.map(String::from)].into_iter().chain(part));
    }
    let notes = [
        (rows.is_empty(), "nothing has been reported in the last minute; is the scope right?"),
        (rows.iter().any(|row| row[0].starts_with('~')), "~ marks an estimate"),
        (top.partial, "some workers' counts are missing: their controller is silent or full"),
    ];
    let notes = notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into());
    let total = format!("{}; {refused} refused; {cut} cut", in_words(&top.total));
    [total].into_iter().chain(output::columns(rows)).chain(notes).collect()
}

fn row(name: String, busy: &Busy) -> [String; 7] {
    let most = busy.trend.iter().copied().max().unwrap_or(0) as f64;
    let bar = |&count: &u64| match count {
        0 => '·',
        _ => BARS[(count as f64 / most * 7.0).round() as usize],
    };
    let about = if busy.estimate { "~" } else { "" };
    [
        format!("{about}{}", busy.actions),
        format!("{:.1}", busy.rate),
        format!("{about}{}", busy.running),
        busy.refused.to_string(),
        busy.cut.to_string(),
        busy.trend.iter().map(bar).collect(),
        name,
    ]
}
