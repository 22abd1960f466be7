//! `quicpath hold` and `quicpath release`.

use anyhow::Result;

use crate::serve_flags::find_user;

#[derive(clap::Args)]
pub(crate) struct Interfaces {
    /// A NIC, or a bond, bridge or VLAN for the NICs under it; may be repeated
    #[arg(long, value_name = "NAME", required = true)]
    iface: Vec<String>,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    interfaces: Interfaces,

    /// The user that the server starts as, by name or number. Only that user and root can then use
    /// the NIC's program, and they can replace or detach it without any capability. To take that back,
    /// release the NIC first
    #[arg(long, value_name = "USER", default_value = "0")]
    user: String,
}

pub(crate) fn hold(args: &Args) -> Result<()> {
    // A container's user is unknown to the host.
    let known = |_| find_user(&args.user).map(|user| user.uid.as_raw());
    let user = args.user.parse().or_else(known)?;
    Ok(quicpath::hold(&args.interfaces.iface, user)?)
}

pub(crate) fn release(args: &Interfaces) -> Result<()> {
    Ok(quicpath::release(&args.iface)?)
}
