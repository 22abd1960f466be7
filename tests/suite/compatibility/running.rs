//! The names that a running server shows: counters, metrics, routes, and BPF maps and programs.

use std::{fs, path::Path};

use http::Method;
use quicpath_lab::output;
use serde_json::Value;

use crate::support::*;

/// The values of these labels depend on the host or the release.
const FREE_LABELS: [&str; 3] = ["worker", "queue", "version"];

/// From a server on xdp, which has the names of the other back ends too.
pub(super) async fn names(binary: &Path) -> Vec<String> {
    let flags = format!("{XDP} --workers 2 --https --metrics");
    let served = Served::launched(lab(), &flags, |lab, _| lab.server.command(binary));
    let mut names = routes(&served).await;
    for field in served.process.ready_line().split(' ').skip(1) {
        names.push(format!("ready {}", field.split('=').next().unwrap()));
    }
    for (host, args) in [
        (&served.lab.server, "stats"),
        (&served.lab.server, "doctor --iface eth0"),
        (&served.lab.client, "perf 10.77.0.1 -n 1 --download 1000"),
    ] {
        let words = Vec::from_iter(args.split(' '));
        let json = output(host.command(binary).args(&words).arg("--json")).unwrap();
        let json = serde_json::from_str(&json).unwrap();
        names.extend(json_paths(&format!("json {} ", words[0]), &json));
    }
    names.extend(metrics(&curl(&served, "http://127.0.0.1:9464/metrics")));
    names.extend(bpf_objects(&served));
    names
}

fn curl(served: &Served, args: &str) -> String {
    let script = format!("curl --noproxy '*' -sSkm 50 {args}");
    served.lab.server.run(&script).unwrap()
}

/// Lines such as `route h3 GET /file 200`. A server cannot list its routes, so these are tried.
async fn routes(served: &Served) -> Vec<String> {
    served.put_file(1000);
    served.put("folder/index.html", "index");
    let status = |args: String| curl(served, &format!("-o /dev/null -w '%{{http_code}}' {args}"));
    let (http3, mut routes) = (served.http3(V4).await, Vec::new());
    for (method, option) in [(Method::GET, ""), (Method::HEAD, "--head")] {
        for path in ["/file", "/folder", "/folder/", "/missing"] {
            let over_quic = http3.request(method.clone(), path).await.status;
            routes.push(format!("route h3 {method} {path} {over_quic}"));
            let over_tcp = status(format!("{option} https://{V4}{path}"));
            routes.push(format!("route https {method} {path} {over_tcp}"));
        }
        for path in ["/metrics", "/healthz"] {
            let status = status(format!("{option} http://127.0.0.1:9464{path}"));
            routes.push(format!("route metrics {method} {path} {status}"));
        }
    }
    for protocol in ["h3", "perf", "quicpath-sha256"] {
        let client = served.client();
        if soon(client.dial(V4, &[protocol.as_bytes()])).await.is_ok() {
            routes.push(format!("alpn {protocol}"));
        }
    }
    routes
}

/// The path of each value, such as `.workers[].rx_xsk`, after `prefix`.
fn json_paths(prefix: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Object(members) => (members.iter())
            .flat_map(|(name, member)| json_paths(&format!("{prefix}.{name}"), member))
            .collect(),
        Value::Array(items) => (items.iter())
            .flat_map(|item| json_paths(&format!("{prefix}[]"), item))
            .collect(),
        _ => vec![prefix.into()],
    }
}

/// A line for each metric's type, and one for each value of each of its labels.
fn metrics(exposition: &str) -> Vec<String> {
    let mut names = Vec::new();
    for line in exposition.lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            names.push(format!("metric {name_and_type}"));
        } else if !line.starts_with('#')
            && let Some((metric, rest)) = line.split_once('{')
        {
            for pair in rest.split('}').next().unwrap().split(',') {
                let (label, _) = pair.split_once('=').unwrap();
                let is_free = FREE_LABELS.contains(&label);
                let shown = if is_free { label } else { pair };
                names.push(format!("metric {metric} {{{shown}}}"));
            }
        }
    }
    names
}

/// Only what this server holds, since other tests' servers have maps of the same names.
fn bpf_objects(served: &Served) -> Vec<String> {
    let show = |kind: &str, id: &str| {
        let script = format!("bpftool --json {kind} show id {id}");
        served.lab.server.json(&script).unwrap()
    };
    let mut names = Vec::new();
    for descriptor in fs::read_dir(format!("/proc/{}/fdinfo", served.process.id())).unwrap() {
        // That of a connection may have been closed meanwhile.
        let info = fs::read_to_string(descriptor.unwrap().path()).unwrap_or_default();
        for line in info.lines() {
            if let Some((kind @ ("map" | "prog"), id)) = line.split_once("_id:") {
                let object = show(kind, id.trim());
                names.push(format!("bpf {kind} {}", object["name"].as_str().unwrap()));
            }
        }
    }
    names
}
