//! Finds the kernel threads that receive for the interfaces of one network namespace.
//!
//! Every lab's threads are called `napi/eth0-…`, so a name does not say whose a thread is. The
//! `netdev` netlink family does, because it answers for the caller's namespace alone.

use std::{fs, iter, os::fd::OwnedFd};

use anyhow::{Context, Result, ensure};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink},
};

const MESSAGE_HEADER_LEN: usize = 16;
const GENERIC_HEADER_LEN: usize = 4;
const ATTRIBUTE_HEADER_LEN: usize = 4;
const ALIGNMENT: usize = 4;

const NLM_F_REQUEST: u16 = 0x1;
const NLM_F_ACK: u16 = 0x4;
const NLM_F_DUMP: u16 = 0x300;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const GENL_ID_CTRL: u16 = 0x10;
const CTRL_CMD_GETFAMILY: u8 = 3;
const CTRL_ATTR_FAMILY_ID: u16 = 1;
const CTRL_ATTR_FAMILY_NAME: u16 = 2;
const NETDEV_CMD_NAPI_GET: u8 = 11;
const NETDEV_A_NAPI_PID: u16 = 4;

/// The process IDs of the NAPI threads in the calling thread's namespace, which must have some.
///
/// Attaching an XDP program can replace a veth's threads, so ask after that.
pub fn napi_threads() -> Result<Vec<u32>> {
    let threads = ask_netdev().context("cannot list NAPI threads; that takes Linux 6.8")?;
    ensure!(!threads.is_empty(), "no interface here has a NAPI thread");
    for thread in &threads {
        // The kernel gives the IDs of the first PID namespace, whichever one asks.
        let name = fs::read_to_string(format!("/proc/{thread}/comm")).unwrap_or_default();
        ensure!(
            name.starts_with("napi/"),
            "NAPI thread {thread} is not visible; run outside any container"
        );
    }
    Ok(threads)
}

fn ask_netdev() -> Result<Vec<u32>> {
    let socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::GENERIC),
    )?;
    let name = attribute(CTRL_ATTR_FAMILY_NAME, b"netdev\0");
    send(&socket, GENL_ID_CTRL, CTRL_CMD_GETFAMILY, NLM_F_ACK, &name)?;
    let family = receive(&socket, CTRL_ATTR_FAMILY_ID)?.pop();
    let family = u16::from_ne_bytes(family.context("the family has no ID")?);
    send(&socket, family, NETDEV_CMD_NAPI_GET, NLM_F_DUMP, &[])?;
    let threads = receive(&socket, NETDEV_A_NAPI_PID)?;
    Ok(threads.into_iter().map(u32::from_ne_bytes).collect())
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = (ATTRIBUTE_HEADER_LEN + value.len()) as u16;
    let mut bytes = [&len.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    bytes
}

fn send(socket: &OwnedFd, family: u16, command: u8, flags: u16, attributes: &[u8]) -> Result<()> {
    let len = (MESSAGE_HEADER_LEN + GENERIC_HEADER_LEN + attributes.len()) as u32;
    let (sequence_and_port, version) = ([0; 8], 1);
    let message = [
        &len.to_ne_bytes()[..],
        &family.to_ne_bytes(),
        &(NLM_F_REQUEST | flags).to_ne_bytes(),
        &sequence_and_port,
        &[command, version, 0, 0],
        attributes,
    ];
    net::send(socket, &message.concat(), SendFlags::empty())?;
    Ok(())
}

/// Reads an answer to its end, and returns one attribute of each message that has it.
fn receive<const LEN: usize>(socket: &OwnedFd, wanted: u16) -> Result<Vec<[u8; LEN]>> {
    let (mut values, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
    loop {
        let (len, _) = net::recv(socket, &mut buffer[..], RecvFlags::empty())?;
        for (kind, body) in messages(&buffer[..len]) {
            let (first_word, rest) = body.split_first_chunk().context("a message is empty")?;
            if kind == NLMSG_ERROR || kind == NLMSG_DONE {
                return match i32::from_ne_bytes(*first_word) {
                    0 => Ok(values),
                    code => Err(Errno::from_raw_os_error(-code).into()),
                };
            }
            if let Some((_, value)) = attributes(rest).find(|(kind, _)| *kind == wanted) {
                values.push(value.try_into()?);
            }
        }
    }
}

fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let (len, rest) = bytes.split_first_chunk()?;
        let kind = u16::from_ne_bytes(*rest.first_chunk()?);
        let message = take_padded(&mut bytes, u32::from_ne_bytes(*len) as usize)?;
        Some((kind, message.get(MESSAGE_HEADER_LEN..)?))
    })
}

fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let (len, rest) = bytes.split_first_chunk()?;
        let kind = u16::from_ne_bytes(*rest.first_chunk()?);
        let attribute = take_padded(&mut bytes, u16::from_ne_bytes(*len).into())?;
        Some((kind, attribute.get(ATTRIBUTE_HEADER_LEN..)?))
    })
}

fn take_padded<'a>(bytes: &mut &'a [u8], len: usize) -> Option<&'a [u8]> {
    let taken = bytes.get(..len)?;
    *bytes = (bytes.get(len.next_multiple_of(ALIGNMENT)..)).unwrap_or_default();
    Some(taken)
}
