//! From a request to a response, whatever the version of HTTP.

mod body;
mod conditions;
mod disk;
mod media_type;
mod range;
mod recent;
mod root;
mod stamp;
mod target;

use std::{io, path::Path, sync::Arc, time::SystemTime};

use anyhow::Result;
use bytes::Bytes;
use headers::{Date, HeaderMapExt};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};

use crate::budget::{Account, Charge, Need, Resource};
pub(crate) use body::Body;
use conditions::Version;
use range::Selection;
use root::{Entry, RootPath};
use target::Target;

const WELCOME_PAGE: &str = include_str!("welcome.html");

/// The charge for a request covers headers of this weight.
const PREPAID_HEADERS: u64 = 4 << 10;
/// What a map of headers takes for one field, beside its name and value.
const FIELD_OVERHEAD: usize = 128;

pub(crate) struct Site {
    root: Option<Arc<RootPath>>,
    shows_dot_files: bool,
}

impl Site {
    /// Without a root, the site is a single built-in page.
    pub(crate) fn open(root: Option<&Path>, shows_dot_files: bool) -> Result<Self> {
        let root = root.map(RootPath::open).transpose()?;
        Ok(Self {
            root,
            shows_dot_files,
        })
    }

    pub(crate) fn reopen(&self) -> Result<()> {
        self.root.as_ref().map_or(Ok(()), |root| root.reopen())
    }

    /// The charge is for unusually large headers, which the response and the log may repeat.
    pub(crate) async fn respond(
        &self,
        request: &Request<()>,
        account: &Account,
    ) -> (Response<Body>, Option<Charge>) {
        let excess = weight(request).saturating_sub(PREPAID_HEADERS);
        let charge = (excess > 0).then(|| account.take(Resource::Memory, excess, Need::Essential));
        let response = match *request.method() {
            _ if matches!(charge, Some(None)) => status(StatusCode::SERVICE_UNAVAILABLE),
            Method::GET | Method::HEAD => self.get(request, account).await,
            _ => with_header(
                status(StatusCode::METHOD_NOT_ALLOWED),
                header::ALLOW,
                "GET, HEAD",
            ),
        };
        (finish(request, response), charge.flatten())
    }

    async fn get(&self, request: &Request<()>, account: &Account) -> Response<Body> {
        let uri = request.uri();
        let Some(target) = Target::parse(uri.path(), self.shows_dot_files) else {
            return status(StatusCode::NOT_FOUND);
        };
        let root = match &self.root {
            Some(root) => Some(root.current().await),
            None => None,
        };
        let found = match root {
            Some(root) if let Some(entry) = root.recall(&target.path) => Ok(entry),
            Some(root) => {
                let Some(descriptor) = account.take(Resource::Descriptors, 1, Need::Essential)
                else {
                    return status(StatusCode::SERVICE_UNAVAILABLE);
                };
                let mut found = root.find(&target.path).await;
                if let Ok(Entry::File(body, _)) = &mut found {
                    body.hold(descriptor);
                }
                found
            }
            None if target.path == Path::new(target::INDEX) => {
                Ok(Entry::File(WELCOME_PAGE.into(), None))
            }
            None => Ok(Entry::Nothing),
        };
        match found {
            Ok(Entry::File(mut body, version)) => {
                let content_type = media_type::of(&target.path, &mut body).await;
                file(request, &content_type, body, version)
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
            .and_then(|version| version.precondition_status(asked)),
        range,
    ) {
        (Some(StatusCode::NOT_MODIFIED), _) => {
            let mut empty = Response::new(Body::from(""));
            *empty.status_mut() = StatusCode::NOT_MODIFIED;
            empty
        }
        (Some(precondition_status), _) => status(precondition_status),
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

fn weight(request: &Request<()>) -> u64 {
    let fields = request.headers().iter();
    let fields = fields.map(|(name, value)| name.as_str().len() + value.len() + FIELD_OVERHEAD);
    let uri = request.uri();
    let path = uri.path_and_query().map_or(0, |path| path.as_str().len());
    let host = uri.authority().map_or(0, |host| host.as_str().len());
    (fields.sum::<usize>() + request.method().as_str().len() + host + 3 * path) as u64
}

/// A response with nothing but a status.
pub(crate) fn refusal(request: &Request<()>, code: StatusCode) -> Response<Body> {
    finish(request, status(code))
}

fn finish(request: &Request<()>, mut response: Response<Body>) -> Response<Body> {
    if request.method() == Method::HEAD {
        *response.body_mut() = Body::Bytes(Bytes::new());
    }
    (response.headers_mut()).typed_insert(Date::from(SystemTime::now()));
    response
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
