//! Makes one report of those of a process's endpoints. Each has a control socket and counters of its
//! own, but they share the XDP program and the queues.

use std::collections::HashSet;

use anyhow::{Result, bail};
use serde_json::{Value, json};

/// What every endpoint that has AF_XDP reports alike.
const SHARED: [&str; 7] = [
    "backend",
    "zero_copy",
    "steering",
    "queues",
    "interface",
    "interfaces",
    "nics",
];

/// Fails unless they are of one process, with at most one datapath of a `Builder`.
pub(super) fn merge(mut reports: Vec<Value>, pid: Option<u32>) -> Result<Value> {
    reports.retain(|it| pid.is_none_or(|pid| it["pid"] == pid));
    reports.sort_by_key(|it| it["endpoint"].as_u64());
    let Some((first, rest)) = reports.split_first() else {
        bail!("that process has no server here; leave out --pid to see which do");
    };
    let is_beside_first = |it: &Value| {
        it["endpoint"].is_u64() && ["instance", "uid"].iter().all(|key| it[key] == first[key])
    };
    if !rest.iter().all(is_beside_first) {
        let describe = |it: &Value| format!("{} of process {}", it["listen"][0], it["pid"]);
        let mut servers = Vec::from_iter(reports.iter().map(describe));
        servers.sort();
        servers.dedup();
        let servers = servers.join(", ").replace('"', "");
        bail!("several servers run here; choose among {servers} with --listen or --pid");
    }
    let mut merged = first.clone();
    if rest.is_empty() && first["endpoint"].is_null() {
        return Ok(merged);
    }
    let has_queues = |it: &&Value| it["queues"].get(0).is_some();
    let fastest = reports.iter().find(has_queues).unwrap_or(first);
    for name in SHARED {
        merged[name] = fastest[name].clone();
    }
    let all = |pointer: &str| {
        let lists = reports
            .iter()
            .filter_map(|it| it.pointer(pointer)?.as_array());
        Vec::from_iter(lists.flatten().cloned())
    };
    merged["workers"] = all("/workers").into();
    for name in ["listen", "fallbacks", "slow_interfaces"] {
        let (mut items, mut seen) = (all(&format!("/{name}")), HashSet::new());
        items.retain(|item| seen.insert(item.to_string()));
        merged[name] = items.into();
    }
    for pointer in ["/kernel_flows", "/cpu/worker_seconds"] {
        if let Some(list @ Value::Array(_)) = merged.pointer_mut(pointer) {
            *list = all(pointer).into();
        }
    }
    let rows = reports.iter().flat_map(|it| {
        // The row is repeated, so nothing in it may be long.
        let backend = it["backend"].as_str().filter(|name| name.len() < 16);
        let row = json!({ "number": it["endpoint"].as_u64(), "listen": it["listen"][0], "backend": backend });
        vec![row; it["workers"].as_array().map_or(0, Vec::len)]
    });
    merged["endpoints"] = rows.collect();
    if let Some(members) = merged.as_object_mut() {
        members.shift_remove("endpoint");
    }
    Ok(merged)
}
