//! From a request to a response, whatever the version of HTTP.

mod body;
mod disk;
mod root;
mod target;

use std::{io, path::Path};

use anyhow::Result;
use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};

use body::Body;
use root::{Entry, Root};
use target::Target;

const WELCOME_PAGE: &str = include_str!("welcome.html");

pub(crate) struct Site {
    root: Option<Root>,
}

impl Site {
    /// Without a root, the site is a single built-in page.
    pub(crate) fn open(root: Option<&Path>) -> Result<Self> {
        let root = root.map(Root::open).transpose()?;
        Ok(Self { root })
    }

    pub(crate) async fn respond(&self, request: &Request<()>) -> Response<Body> {
        match *request.method() {
            Method::GET => self.get(request.uri()).await,
            Method::HEAD => self
                .get(request.uri())
                .await
                .map(|_| Body::Bytes(Bytes::new())),
            _ => with_header(
                status(StatusCode::METHOD_NOT_ALLOWED),
                header::ALLOW,
                "GET, HEAD",
            ),
        }
    }

    async fn get(&self, uri: &http::Uri) -> Response<Body> {
        let Some(target) = Target::parse(uri.path()) else {
            return status(StatusCode::NOT_FOUND);
        };
        let found = match &self.root {
            Some(root) => root.find(&target.path).await,
            None if target.path == Path::new(target::INDEX) => Ok(Entry::File(WELCOME_PAGE.into())),
            None => Ok(Entry::Nothing),
        };
        match found {
            Ok(Entry::File(body)) => content(StatusCode::OK, &content_type(&target.path), body),
            Ok(Entry::Folder) if !target.is_index => {
                let moved = status(StatusCode::MOVED_PERMANENTLY);
                with_header(moved, header::LOCATION, &target::folder_location(uri))
            }
            Ok(_) => status(StatusCode::NOT_FOUND),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                status(StatusCode::FORBIDDEN)
            }
            Err(error) => {
                tracing::debug!("cannot open {:?}: {error}", target.path);
                status(StatusCode::SERVICE_UNAVAILABLE)
            }
        }
    }
}

fn content_type(path: &Path) -> String {
    match mime_guess::from_path(path).first_or_octet_stream() {
        mime if mime.type_() == mime_guess::mime::TEXT => format!("{mime}; charset=utf-8"),
        mime => mime.to_string(),
    }
}

fn status(status: StatusCode) -> Response<Body> {
    let body = Body::Bytes(format!("{status}\n").into());
    content(status, "text/plain; charset=utf-8", body)
}

fn content(status: StatusCode, content_type: &str, body: Body) -> Response<Body> {
    let len = body.len();
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_LENGTH, len.into());
    with_header(response, header::CONTENT_TYPE, content_type)
}

fn with_header(
    mut response: Response<Body>,
    name: header::HeaderName,
    value: &str,
) -> Response<Body> {
    if let Ok(value) = HeaderValue::from_str(value) {
        response.headers_mut().insert(name, value);
    }
    response
}
