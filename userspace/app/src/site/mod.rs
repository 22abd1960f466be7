//! From a request to a response, whatever the version of HTTP.

mod body;
mod request;
mod root;
mod version;

use std::{
    io,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use bytes::Bytes;
use headers::{Date, HeaderMapExt};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};

use crate::budget::{Account, Charge, Need, Resource};
pub(crate) use body::Body;
use request::{INDEX, Selection, Target};
use root::{Entry, RootPath};
use version::Version;

pub(crate) const MAX_HEADER_BYTES: u64 = 32 * 1024;
/// How long a request's headers may take.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a client may take nothing at all, and keep its files open meanwhile.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(120);

const WELCOME_PAGE: &str = include_str!("welcome.html");

/// The charge for a request covers headers of this weight.
const PREPAID_HEADERS: u64 = 4 << 10;
/// What a map of headers takes for one field, beside its name and value.
const FIELD_OVERHEAD: usize = 128;

/// Where mime_guess has no type for an ending, or not the one that is registered with IANA.
const REGISTERED: &[(&[&str], &str)] = &[
    (&["cjs", "mjs"], "text/javascript"),
    (&["cmfa", "m4a", "m4b"], "audio/mp4"),
    (&["cmfv", "m4v"], "video/mp4"),
    (&["m3u8"], "application/vnd.apple.mpegurl"),
    (&["m4s"], "video/iso.segment"),
    (&["mka"], "audio/matroska"),
    (&["mkv"], "video/matroska"),
    (&["otf"], "font/otf"),
    (&["toml"], "application/toml"),
    (&["ts"], "video/mp2t"),
    (&["woff"], "font/woff"),
    (&["yaml", "yml"], "application/yaml"),
    (&["zst"], "application/zstd"),
];

/// A declaration must lie within this many bytes, in HTML and in CSS.
const DECLARATION_LEN: u64 = 1024;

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
            None if target.path == Path::new(INDEX) => Ok(Entry::File(WELCOME_PAGE.into(), None)),
            None => Ok(Entry::Nothing),
        };
        match found {
            Ok(Entry::File(mut body, version)) => {
                let content_type = media_type(&target.path, &mut body).await;
                file(request, &content_type, body, version)
            }
            Ok(Entry::Folder) if !target.is_index => {
                let moved = status(StatusCode::MOVED_PERMANENTLY);
                with_header(moved, header::LOCATION, &request::folder_location(uri))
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
    let may_cut =
        |version: &Version| request.method() == Method::GET && version.allows_range(asked);
    let range = match asked.get(header::RANGE) {
        Some(range) if version.as_ref().is_some_and(may_cut) => {
            request::select(range.as_bytes(), len)
        }
        _ => Selection::Whole,
    };
    let unmet = (version.as_ref()).and_then(|version| version.precondition_status(asked));
    let mut response = match (unmet, range) {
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

/// Text is UTF-8 unless it names its own encoding, which a `charset` here would override.
async fn media_type(path: &Path, body: &mut Body) -> String {
    let ending = path.extension().unwrap_or_default();
    let registered = (REGISTERED.iter())
        .find(|(endings, _)| endings.iter().any(|it| ending.eq_ignore_ascii_case(it)));
    let media_type = (registered.map(|(_, media_type)| *media_type))
        .or_else(|| mime_guess::from_path(path).first_raw())
        .unwrap_or("application/octet-stream");
    let names_its_own = match media_type {
        "text/html" | "text/css" | "text/xml" => {
            declares_encoding(&body.peek(DECLARATION_LEN).await.unwrap_or_default())
        }
        _ => false,
    };
    if media_type.starts_with("text/") && !names_its_own {
        format!("{media_type}; charset=utf-8")
    } else {
        media_type.into()
    }
}

fn declares_encoding(start: &[u8]) -> bool {
    let start = String::from_utf8_lossy(start).to_ascii_lowercase();
    let has_tag = |name: &str, attribute: &str| {
        let mut tags = start
            .split(name)
            .skip(1)
            .filter_map(|rest| rest.split_once('>'));
        tags.any(|(attributes, _)| attributes.contains(attribute))
    };
    start.starts_with("@charset") || has_tag("<meta", "charset") || has_tag("<?xml", "encoding")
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
