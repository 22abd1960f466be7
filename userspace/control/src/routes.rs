//! `/metrics` for Prometheus, and `/healthz`.

use std::{convert::Infallible, sync::Arc};

use http::{Request, Response, StatusCode, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use prometheus::TEXT_FORMAT;
use tokio::net::TcpStream;

use crate::{BoxError, Subject, metrics};

pub(crate) async fn answer(client: TcpStream, subject: Arc<impl Subject>) -> Result<(), BoxError> {
    let respond = service_fn(|request: Request<_>| {
        let subject = &*subject;
        async move { Ok::<_, Infallible>(respond(request.uri().path(), subject).await) }
    });
    Ok(http1::Builder::new()
        .keep_alive(false)
        .serve_connection(TokioIo::new(client), respond)
        .await?)
}

async fn respond(path: &str, subject: &impl Subject) -> Response<String> {
    let (code, text) = match path {
        "/metrics" => match subject
            .report()
            .and_then(|report| Ok(metrics::page(&report)?))
        {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        },
        "/healthz" => match subject.health_problem().await {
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
