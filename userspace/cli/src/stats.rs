//! `quicpath stats`.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::Value;

use crate::control;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The server's first address [default: the only server in this network namespace]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,

    /// Print every counter as JSON, where the table leaves out those that are zero
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let report = control::ask(args.listen)?;
    let text = match args.json {
        true => format!("{report:#}\n"),
        false => tables(&report),
    };
    crate::print(&text)
}

fn tables(report: &Value) -> String {
    let columns = |key: &str| report[key].as_array().map_or(&[][..], Vec::as_slice);
    let backend = report["backend"]
        .as_str()
        .unwrap_or_default()
        .escape_debug();
    [
        format!("backend={backend} zero_copy={}\n", report["zero_copy"]),
        table("steering", None, std::slice::from_ref(&report["steering"])),
        table("workers", Some("worker"), columns("workers")),
        table("queues", Some("queue"), columns("queues")),
    ]
    .concat()
}

/// A row for each counter that is not zero everywhere, and a column for each object.
fn table(title: &str, column_name: Option<&str>, columns: &[Value]) -> String {
    let line = |name: &str, cells: Vec<String>| {
        let cells: String = cells.iter().map(|cell| format!("{cell:>13}")).collect();
        format!("{name:<26}{cells}\n")
    };
    let names = columns
        .first()
        .and_then(Value::as_object)
        .into_iter()
        .flatten();
    let rows: String = (names.map(|(name, _)| name))
        .filter(|name| columns.iter().any(|column| column[name] != 0))
        .map(|name| {
            let values = columns.iter().map(|column| column[name].to_string());
            line(&format!("  {}", name.escape_debug()), values.collect())
        })
        .collect();
    if rows.is_empty() {
        return rows;
    }
    let headings = (0..columns.len()).map(|index| match column_name {
        Some(name) => format!("{name} {index}"),
        None => "total".into(),
    });
    format!("\n{}{rows}", line(title, headings.collect()))
}
