//! `/metrics` for Prometheus, and `/healthz`.

use std::{convert::Infallible, sync::Arc};

use anyhow::Result;
use http::{Request, Response, StatusCode, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};
use serde_json::Value;
use tokio::net::TcpStream;

use crate::status::{Status, is_gauge};

pub(crate) async fn answer(client: TcpStream, status: Arc<Status>) -> Result<()> {
    let respond = service_fn(|request: Request<_>| {
        let status = &status;
        async move { Ok::<_, Infallible>(respond(request.uri().path(), status).await) }
    });
    Ok(http1::Builder::new()
        .keep_alive(false)
        .serve_connection(TokioIo::new(client), respond)
        .await?)
}

async fn respond(path: &str, status: &Status) -> Response<String> {
    let (code, text) = match path {
        "/metrics" => match status.report().and_then(|report| exposition(&report)) {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        },
        "/healthz" => match status.health_problem().await {
            None => (StatusCode::OK, "ok\n".into()),
            Some(problem) => (StatusCode::SERVICE_UNAVAILABLE, problem + "\n"),
        },
        _ => (
            StatusCode::NOT_FOUND,
            "there are /metrics and /healthz\n".into(),
        ),
    };
    let mut response = Response::new(text);
    *response.status_mut() = code;
    response.headers_mut().insert(
        header::CONTENT_TYPE,
        header::HeaderValue::from_static(TEXT_FORMAT),
    );
    response
}

fn exposition(report: &Value) -> Result<String> {
    let registry = Registry::new_custom(Some("quicpath".into()), None)?;
    let counter = |name: &str, help: &str, labels: &[&str]| {
        let metric = IntCounterVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(metric.clone())).map(|()| metric)
    };
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let metric = IntGaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(metric.clone())).map(|()| metric)
    };
    let info = gauge(
        "info",
        "Always 1, with the release and the back end.",
        &["version", "backend"],
    )?;
    info.with_label_values(&[
        env!("CARGO_PKG_VERSION"),
        report["backend"].as_str().unwrap_or_default(),
    ])
    .set(1);

    for (section, name, help, label) in [
        (
            "steering",
            "steering_total",
            "Runs of the BPF programs, by how they ended.",
            "outcome",
        ),
        (
            "https",
            "https_events_total",
            "What the TCP listeners did.",
            "event",
        ),
        (
            "log",
            "log_events_total",
            "What the log could not keep.",
            "event",
        ),
    ] {
        let metric = counter(name, help, &[label])?;
        for (name, value) in values(&report[section]) {
            metric.with_label_values(&[name]).inc_by(value);
        }
    }
    let budget_events = counter(
        "budget_events_total",
        "Clients and requests that were refused or closed to stay within the limits.",
        &["event"],
    )?;
    let budget = gauge(
        "budget",
        "What all clients hold, and what they may.",
        &["name"],
    )?;
    for (name, value) in values(&report["budget"]) {
        if is_gauge(name) {
            budget.with_label_values(&[name]).set(value as i64);
        } else {
            budget_events.with_label_values(&[name]).inc_by(value);
        }
    }
    let events = counter(
        "worker_events_total",
        "What each worker received, sent and decided.",
        &["worker", "event"],
    )?;
    let drops = counter(
        "worker_drops_total",
        "Datagrams that each worker dropped, by reason.",
        &["worker", "reason"],
    )?;
    let open = gauge(
        "worker_open",
        "What each worker has in hand.",
        &["worker", "kind"],
    )?;
    for (worker, name, value) in numbered(&report["workers"]) {
        match name.strip_prefix("drop_") {
            Some(reason) => drops.with_label_values(&[&*worker, reason]).inc_by(value),
            None if is_gauge(name) => open
                .with_label_values(&[&*worker, name.trim_end_matches("_open")])
                .set(value as i64),
            None => events.with_label_values(&[&*worker, name]).inc_by(value),
        }
    }
    let queues = gauge(
        "queue_state",
        "The frames and the mode of each AF_XDP queue.",
        &["queue", "name"],
    )?;
    for (queue, name, value) in numbered(&report["queues"]) {
        queues.with_label_values(&[&*queue, name]).set(value as i64);
    }
    Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
}

fn values(object: &Value) -> impl Iterator<Item = (&str, u64)> {
    (object.as_object().into_iter().flatten())
        .filter_map(|(name, value)| Some((name.as_str(), value.as_u64()?)))
}

fn numbered(objects: &Value) -> impl Iterator<Item = (String, &str, u64)> {
    (objects.as_array().into_iter().flatten().enumerate()).flat_map(|(index, object)| {
        values(object).map(move |(name, value)| (index.to_string(), name, value))
    })
}
