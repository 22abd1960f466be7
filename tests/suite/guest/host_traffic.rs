//! The host's own packets, which in zero-copy mode arrive in the server's frames too.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use quicpath_lab::{Host, Lab, SERVER_V4};

use crate::support::*;

/// Whether the server's host answers one ping in an IP packet of this length.
pub(super) fn answers_ping(client: &Host, len: u32) -> bool {
    let payload = len - 20 - 8;
    (client.run(&format!("ping -c 1 -W 2 -s {payload} {SERVER_V4}"))).is_ok()
}

/// It may take a while, since many changes make a NIC lose its carrier.
pub(super) async fn await_ping(lab: &Lab, len: u32) {
    let what = format!("an answer to a ping of {len} bytes");
    eventually(&what, || answers_ping(&lab.client, len)).await;
}

/// Pings with full-size packets for as long as `work` takes. A busy NIC may drop a few.
pub(super) async fn expect_pings_during(lab: &Lab, work: impl Future<Output = ()>) {
    let (client, (working, done)) = (lab.client.clone(), mpsc::channel::<()>());
    let pinging = thread::spawn(move || {
        let (mut sent, mut answered) = (0, 0);
        while done.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
            sent += 1;
            answered += u32::from(answers_ping(&client, 1500));
        }
        (sent, answered)
    });
    work.await;
    drop(working);
    let (sent, answered) = pinging.join().unwrap();
    println!("{answered} of {sent} pings were answered");
    assert!(answered > 0 && 4 * answered >= 3 * sent);
}

/// Sends 3 MB to the server's host.
pub(super) fn expect_tcp(lab: &Lab) {
    let listener = inside(&lab.server, || TcpListener::bind((SERVER_V4, 0)).unwrap());
    let _there = lab.client.enter().unwrap();
    let mut sender = TcpStream::connect_timeout(&listener.local_addr().unwrap(), PATIENCE).unwrap();
    let sending = thread::spawn(move || sender.write_all(&random_bytes(3_000_000)).unwrap());
    let (mut receiver, mut received) = (listener.accept().unwrap().0, Vec::new());
    receiver.set_read_timeout(Some(PATIENCE)).unwrap();
    receiver.read_to_end(&mut received).unwrap();
    sending.join().unwrap();
    assert!(received == random_bytes(3_000_000));
}
