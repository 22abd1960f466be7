//! Makes the server's words fit to print and to publish: no addresses, and no control characters.

use std::net::{IpAddr, SocketAddr};

use crate::trial::protocol::Host;

const ANY_IFACE: &str = "IF";

pub(super) struct Scrubber {
    /// The interface's name, if it must not be shown.
    hidden: Option<String>,
    shown: String,
}

impl Scrubber {
    pub(super) fn new(iface: Option<&str>, is_lab: bool) -> Self {
        // The name ends up in a command that the operator is told to run.
        let is_harmless = |name: &&str| {
            !holds_mac(name)
                && name
                    .chars()
                    .all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
        };
        let iface = iface.filter(|name| !name.is_empty());
        let shown = iface.filter(is_harmless).filter(|_| !is_lab);
        Self {
            hidden: iface.filter(|_| shown.is_none()).map(Into::into),
            shown: shown.unwrap_or(ANY_IFACE).into(),
        }
    }

    pub(super) fn iface(&self) -> &str {
        &self.shown
    }

    pub(super) fn clean(&self, text: &str) -> String {
        let mut text = text.replace(char::is_control, " ");
        if let Some(name) = &self.hidden {
            text = text.replace(name, ANY_IFACE);
        }
        Vec::from_iter(text.split(' ').map(without_address)).join(" ")
    }

    pub(super) fn clean_host(&self, host: &mut Host) {
        let texts = [&mut host.quicpath, &mut host.kernel, &mut host.cpu].into_iter();
        for text in texts.chain(&mut host.driver).chain(&mut host.queues) {
            *text = self.clean(text);
        }
    }
}

/// udev names some interfaces for their MAC address.
fn holds_mac(word: &str) -> bool {
    let is_octet = |part: &str| part.len() == 2 && u8::from_str_radix(part, 16).is_ok();
    let is_mac = word.split(':').count() == 6 && word.split(':').all(is_octet);
    is_mac || word.starts_with("enx") || word.starts_with("wlx")
}

fn without_address(word: &str) -> String {
    let bare = word.trim_matches(|letter| "\"`(),;.".contains(letter));
    let is_address = |text: &&str| {
        text.parse::<IpAddr>().is_ok() || text.parse::<SocketAddr>().is_ok() || holds_mac(text)
    };
    let unprefixed = bare.split('/').next().unwrap_or(bare);
    let forms = [
        unprefixed,
        unprefixed.strip_suffix(':').unwrap_or(unprefixed),
    ];
    match forms.into_iter().find(is_address) {
        Some(address) => word.replace(address, "ADDRESS"),
        None => word.into(),
    }
}
