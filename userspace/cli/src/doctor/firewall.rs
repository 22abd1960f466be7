//! Whether this host's nftables rules let a new client's first packet in.
//!
//! The rules are followed for a packet of which only the family, the protocol and the port are known.
//! A rule that asks for more may match or not, and a verdict needs all ways to end alike.

use std::{collections::HashMap, fs, io::ErrorKind, net::SocketAddr, process::Command};

use serde::Serialize;
use serde_json::{Value, json};

#[derive(Serialize)]
pub(super) struct Port {
    port: u16,
    /// 4, 6 or both.
    ip_versions: Vec<u8>,
    pub(super) state: State,
    pub(super) detail: String,
    pub(super) remedy: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum State {
    Open,
    Closed,
    Unknown,
}

/// With the reason, which for a closed port is the chain.
type Verdict = (State, String);

/// One for each port that clients of other hosts dial, or two if IPv4 and IPv6 differ.
pub(super) fn look(addresses: &[SocketAddr]) -> Vec<Port> {
    let (ruleset, mut verdicts) = (read_ruleset(), Vec::<(u16, Verdict, Vec<u8>)>::new());
    for address in addresses {
        let (ip, port) = (address.ip().to_canonical(), address.port());
        let versions: &[u8] = match ip {
            _ if ip.is_loopback() || port == 0 => &[],
            _ if ip.is_ipv4() => &[4],
            _ if ip.is_unspecified() => &[4, 6],
            _ => &[6],
        };
        for &version in versions {
            let verdict = match &ruleset {
                Ok(ruleset) => judge(ruleset, version, port),
                Err(reason) => (State::Unknown, reason.clone()),
            };
            match (verdicts.iter_mut()).find(|it| it.0 == port && it.1 == verdict) {
                Some((.., known)) if known.contains(&version) => {}
                Some((.., known)) => known.push(version),
                None => verdicts.push((port, verdict, vec![version])),
            }
        }
    }
    verdicts.into_iter().map(describe).collect()
}

fn describe((port, (state, reason), ip_versions): (u16, Verdict, Vec<u8>)) -> Port {
    let what = match ip_versions[..] {
        [version] => format!("UDP port {port} for IPv{version}"),
        _ => format!("UDP port {port}"),
    };
    let detail = match state {
        State::Open => format!("this host's rules let {what} in, but the network's are not seen"),
        State::Closed => format!("{what} is closed, by the chain `{reason}`"),
        State::Unknown => format!("cannot tell whether {what} is open: {reason}"),
    };
    let remedy = (state == State::Closed).then(|| {
        format!(
            "open it with the tool that made the chain, or run `nft insert rule {reason} udp dport {port} accept`"
        )
    });
    Port {
        port,
        ip_versions,
        state,
        detail,
        remedy,
    }
}

fn read_ruleset() -> Result<Vec<Value>, String> {
    // An ordinary user's path may lack it.
    let list = |nft| Command::new(nft).args(["-j", "list", "ruleset"]).output();
    let listed =
        (list("nft").or_else(|_| list("/usr/sbin/nft"))).map_err(|_| "`nft` is not installed")?;
    if !listed.status.success() {
        return Err("`nft list ruleset` fails, as it does for all but root".into());
    }
    match serde_json::from_slice(&listed.stdout).map(|mut it: Value| it["nftables"].take()) {
        Ok(Value::Array(ruleset)) => Ok(ruleset),
        _ => Err("the output of `nft -j list ruleset` cannot be read".into()),
    }
}

fn has_legacy_tables(version: u8) -> bool {
    let family = if version == 4 { "ip" } else { "ip6" };
    match fs::read(format!("/proc/thread-self/net/{family}_tables_names")) {
        Ok(names) => !names.is_empty(),
        Err(error) => error.kind() != ErrorKind::NotFound,
    }
}

const UDP: u8 = 17;

// The ways in which a packet can leave a chain, as bits.
const ACCEPTED: u8 = 1;
const DROPPED: u8 = 2;
const RETURNED: u8 = 4;
/// By a statement that is not understood, and that may have changed the packet.
const OTHER: u8 = 8;
/// Only of a rule: the next one is tried.
const GOES_ON: u8 = 16;

fn judge(ruleset: &[Value], version: u8, port: u16) -> Verdict {
    let mut walk = Walk {
        ruleset,
        version,
        port,
        rules: HashMap::new(),
        ends: HashMap::new(),
    };
    for rule in ruleset.iter().filter_map(|it| it.get("rule")) {
        (walk
            .rules
            .entry(chain_of(rule, &rule["chain"]))
            .or_default())
        .push(rule);
    }
    let (mut closed_by, mut doubt) = (None, None);
    for chain in ruleset.iter().filter_map(|it| it.get("chain")) {
        let (id, hook) = (chain_of(chain, &chain["name"]), text(&chain["hook"]));
        let other_family = if version == 4 { "ip6" } else { "ip" };
        if !["ingress", "prerouting", "input"].contains(&hook)
            || ["arp", other_family].contains(&id[0])
        {
            continue;
        }
        let policy = if chain["policy"] == "drop" {
            DROPPED
        } else {
            ACCEPTED
        };
        let ends = replace(walk.chain(id), RETURNED, policy);
        let name = id.join(" ").replace(char::is_control, " ");
        let unclear =
            format!("it depends on rules of the chain `{name}` that ask for more than the port");
        // The other chains see only some devices' packets, or only some of a flow's.
        let sees_all = hook == "input" && chain["type"] == "filter" && id[0] != "bridge";
        if ends & OTHER != 0 {
            return (State::Unknown, unclear);
        } else if ends == DROPPED && sees_all && !walk.may_be_dormant(id) {
            closed_by = closed_by.or(Some(name));
        } else if ends != ACCEPTED {
            doubt = doubt.or(Some(unclear));
        }
    }
    match (closed_by, doubt) {
        (Some(chain), _) => (State::Closed, chain),
        (None, Some(doubt)) => (State::Unknown, doubt),
        _ if has_legacy_tables(version) => (State::Unknown, "iptables-legacy has rules".into()),
        _ => (State::Open, String::new()),
    }
}

/// A family, a table and a name.
type Id<'a> = [&'a str; 3];

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn chain_of<'a>(object: &'a Value, name: &'a Value) -> Id<'a> {
    [&object["family"], &object["table"], name].map(text)
}

fn replace(ends: u8, old: u8, new: u8) -> u8 {
    if ends & old == 0 {
        ends
    } else {
        ends & !old | new
    }
}

struct Walk<'a> {
    ruleset: &'a [Value],
    version: u8,
    port: u16,
    rules: HashMap<Id<'a>, Vec<&'a Value>>,
    /// Of the chains that were followed. The kernel allows no loop, and only 16 levels.
    ends: HashMap<Id<'a>, u8>,
}

impl<'a> Walk<'a> {
    /// Some releases of nft print junk in place of a table's only flag.
    fn may_be_dormant(&self, [family, table, _]: Id<'_>) -> bool {
        let mut tables = self.ruleset.iter().map(|it| &it["table"]);
        let table = tables.find(|it| it["family"] == family && it["name"] == table);
        table.is_none_or(|it| match &it["flags"] {
            Value::Array(flags) => flags.contains(&json!("dormant")),
            flag => !flag.is_null(),
        })
    }

    fn chain(&mut self, id: Id<'a>) -> u8 {
        if let Some(&ends) = self.ends.get(&id) {
            return ends;
        }
        self.ends.insert(id, OTHER);
        let mut ends = GOES_ON;
        for rule in self.rules.remove(&id).unwrap_or_default() {
            if ends & GOES_ON != 0 {
                ends = replace(ends, GOES_ON, self.rule(id, rule));
            }
        }
        ends = replace(ends, GOES_ON, RETURNED);
        self.ends.insert(id, ends);
        ends
    }

    fn rule(&mut self, id: Id<'a>, rule: &'a Value) -> u8 {
        let mut if_unmatched = 0;
        for statement in rule["expr"].as_array().into_iter().flatten() {
            let Some((kind, it)) = statement.as_object().and_then(|it| it.iter().next()) else {
                return OTHER;
            };
            let matches = match (&**kind, text(&it["type"]), text(&it["name"])) {
                ("match", ..) => self.test(id, &it["left"], text(&it["op"]), &it["right"]),
                ("counter" | "log", ..) | ("xt", _, "comment" | "LOG") => Some(true),
                ("limit", ..) | ("xt", "match", _) => None,
                ("vmap", ..) => return if_unmatched | self.verdict_map(id, it),
                _ => return if_unmatched | self.verdict(id, statement),
            };
            match matches {
                Some(true) => {}
                Some(false) => return GOES_ON,
                None => if_unmatched = GOES_ON,
            }
        }
        GOES_ON
    }

    fn verdict(&mut self, [family, table, _]: Id<'a>, statement: &'a Value) -> u8 {
        let has = |kind| statement.get(kind).is_some();
        let target = |kind: &str| Some([family, table, statement[kind]["target"].as_str()?]);
        match (target("jump"), target("goto")) {
            (Some(chain), _) => replace(self.chain(chain), RETURNED, GOES_ON),
            (_, Some(chain)) => self.chain(chain),
            _ if has("accept") => ACCEPTED,
            _ if has("drop") || has("reject") || statement["xt"]["name"] == "REJECT" => DROPPED,
            _ if has("return") => RETURNED,
            _ => OTHER,
        }
    }

    fn verdict_map(&mut self, id: Id<'a>, map: &'a Value) -> u8 {
        let Some(entries) = map["data"]["set"].as_array() else {
            return OTHER;
        };
        let mut ends = 0;
        for entry in entries {
            match self.test(id, &map["key"], "==", &entry[0]) {
                Some(true) => return ends | self.verdict(id, &entry[1]),
                Some(false) => {}
                None => ends |= self.verdict(id, &entry[1]),
            }
        }
        ends | GOES_ON
    }

    /// `None` if the packet may match or not.
    fn test(&self, id: Id<'_>, left: &Value, op: &str, right: &Value) -> Option<bool> {
        let (header, field) = (&left["payload"]["protocol"], &left["payload"]["field"]);
        let is_in = |spellings: &[Value]| self.holds(id, right, spellings);
        let is_equal = match (text(header), text(field), text(&left["meta"]["key"])) {
            ("tcp" | "icmp" | "icmpv6" | "igmp" | "sctp" | "dccp", ..) => return Some(false),
            ("ip", ..) if self.version != 4 => return Some(false),
            ("ip6", ..) if self.version != 6 => return Some(false),
            ("udp" | "th", "dport", _) => is_in(&[json!(self.port)])?,
            ("ip", "protocol", _) | ("ip6", "nexthdr", _) | (.., "l4proto") => {
                is_in(&[json!(UDP), json!("udp")])?
            }
            (.., "nfproto") => is_in(&[json!(format!("ipv{}", self.version))])?,
            (.., "iif" | "iifname") if right == "lo" => false,
            _ if left["ct"]["key"] == "state" => is_in(&[json!("new")])?,
            _ => return None,
        };
        match op {
            "==" | "in" => Some(is_equal),
            "!=" => Some(!is_equal),
            _ => None,
        }
    }

    /// Whether a value, a range or a set has what is spelled in one of these ways.
    fn holds(&self, id: Id<'_>, right: &Value, spellings: &[Value]) -> Option<bool> {
        let inner = right.get("set").unwrap_or(right);
        if let Some(members) = inner.as_array() {
            let mut each = members.iter().map(|it| self.holds(id, it, spellings));
            return each.try_fold(false, |found, it| Some(found | it?));
        }
        if let Some(name) = text(inner).strip_prefix('@') {
            let mut sets = self.ruleset.iter().map(|it| &it["set"]);
            let set = sets.find(|it| chain_of(it, &it["name"]) == [id[0], id[1], name])?;
            return self.holds(id, set.get("elem")?, spellings);
        }
        if let Some(range) = inner.get("range") {
            return Some(
                (range[0].as_u64()?..=range[1].as_u64()?).contains(&spellings[0].as_u64()?),
            );
        }
        // A map's catch-all holds only what no other entry does.
        if inner == "*" {
            return None;
        }
        let is_alike =
            |it: &Value| it.is_string() && inner.is_string() || it.is_u64() && inner.is_u64();
        (spellings.iter().any(is_alike)).then(|| spellings.contains(inner))
    }
}
