//! From a request to a response, whatever the version of HTTP.

mod body;
mod conditions;
mod disk;
mod range;
mod root;
mod target;

use std::{io, path::Path, time::SystemTime};

use anyhow::Result;
use bytes::Bytes;
use headers::{Date, HeaderMapExt};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};

pub(crate) use body::Body;
use conditions::Version;
use range::Selection;
use root::{Entry, Root};
use target::Target;

const WELCOME_PAGE: &str = include_str!("welcome.html");

pub(crate) struct Site {
    root: Option<Root>,
    shows_dot_files: bool,
}

impl Site {
    /// Without a root, the site is a single built-in page.
    pub(crate) fn open(root: Option<&Path>, shows_dot_files: bool) -> Result<Self> {
        let root = root.map(Root::open).transpose()?;
        Ok(Self {
            root,
            shows_dot_files,
        })
    }

    pub(crate) async fn respond(&self, request: &Request<()>) -> Response<Body> {
        let mut response = match *request.method() {
            Method::GET => self.get(request).await,
            Method::HEAD => self.get(request).await.map(|_| Body::Bytes(Bytes::new())),
            _ => with_header(
                status(StatusCode::METHOD_NOT_ALLOWED),
                header::ALLOW,
                "GET, HEAD",
            ),
        };
        response
            .headers_mut()
            .typed_insert(Date::from(SystemTime::now()));
        response
    }

    async fn get(&self, request: &Request<()>) -> Response<Body> {
        let uri = request.uri();
        let Some(target) = Target::parse(uri.path(), self.shows_dot_files) else {
            return status(StatusCode::NOT_FOUND);
        };
        let found = match &self.root {
            Some(root) => root.find(&target.path).await,
            None if target.path == Path::new(target::INDEX) => {
                Ok(Entry::File(WELCOME_PAGE.into(), None))
            }
            None => Ok(Entry::Nothing),
        };
        match found {
            Ok(Entry::File(body, version)) => {
                file(request, &content_type(&target.path), body, version)
            }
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

fn file(
    request: &Request<()>,
    content_type: &str,
    mut body: Body,
    version: Option<Version>,
) -> Response<Body> {
    let (asked, len) = (request.headers(), body.len());
    let range = (asked
        .get(header::RANGE)
        .filter(|_| request.method() == Method::GET))
    .filter(|_| {
        version
            .as_ref()
            .is_some_and(|version| version.allows_range(asked))
    })
    .map_or(Selection::Whole, |range| {
        range::select(range.as_bytes(), len)
    });
    let mut response = match (
        version
            .as_ref()
            .and_then(|version| version.objection(asked)),
        range,
    ) {
        (Some(StatusCode::NOT_MODIFIED), _) => {
            let mut empty = Response::new(Body::from(""));
            *empty.status_mut() = StatusCode::NOT_MODIFIED;
            empty
        }
        (Some(objection), _) => status(objection),
        (None, Selection::Whole) => content(StatusCode::OK, content_type, body),
        (None, Selection::Part(part)) => {
            let place = format!("bytes {}-{}/{len}", part.start, part.end - 1);
            body.narrow(part);
            with_header(
                content(StatusCode::PARTIAL_CONTENT, content_type, body),
                header::CONTENT_RANGE,
                &place,
            )
        }
        (None, Selection::Unsatisfiable) => with_header(
            status(StatusCode::RANGE_NOT_SATISFIABLE),
            header::CONTENT_RANGE,
            &format!("bytes */{len}"),
        ),
    };
    if let Some(version) = version {
        version.describe(response.headers_mut());
        (response.headers_mut()).insert(header::ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    }
    response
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

pub(crate) fn with_header(
    mut response: Response<Body>,
    name: header::HeaderName,
    value: &str,
) -> Response<Body> {
    if let Ok(value) = HeaderValue::from_str(value) {
        response.headers_mut().insert(name, value);
    }
    response
}
