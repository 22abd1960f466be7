//! Faults that only the socket's owner can provoke, on each driver.

use std::time::Duration;

use quicpath_lab::Host;

use super::*;
use crate::io::{
    epoll::Epoll,
    udp::uring::{probe::UringFeatures, ring::UringMode},
};

fn copying(mode: UringMode) -> Option<UringFeatures> {
    Some(UringFeatures {
        polls_napi: false,
        mode,
        zero_copy_send: false,
    })
}

fn sender(epoll: &Arc<Epoll>, uring: Option<UringFeatures>) -> KernelSocket {
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let uring = uring.map(|features| IdleUring::new(&udp, features).unwrap());
    let idle = IdleSocket::new(udp, uring).unwrap();
    idle.open(epoll.clone(), Arc::default()).unwrap()
}

fn train<'a>(receiver: &UdpSocket, contents: &'a [u8]) -> Transmit<'a> {
    receiver
        .set_read_timeout(Some(Duration::from_secs(30)))
        .unwrap();
    Transmit {
        destination: receiver.local_addr().unwrap(),
        ecn: None,
        contents,
        segment_size: Some(2),
        source: None,
    }
}

fn expect_datagrams(receiver: &UdpSocket, contents: &[u8]) {
    for expected in contents.chunks(2) {
        let mut datagram = [0; 100];
        let len = receiver.recv(&mut datagram).unwrap();
        assert_eq!(&datagram[..len], expected);
    }
}

fn flush(epoll: &Arc<Epoll>, socket: &mut KernelSocket) {
    while socket.flush() == Backlog::Left {
        epoll.block_on(|cx| socket.poll_unblocked(cx)).unwrap();
    }
}

#[test]
fn a_train_that_gso_refuses_is_sent_again_unsegmented() {
    let (host, epoll) = (Host::new().unwrap(), Epoll::new());
    let _there = host.enter().unwrap();
    for mode in [
        None,
        copying(UringMode::Deferred),
        copying(UringMode::Cooperative),
        copying(UringMode::Polled),
    ] {
        let receiver = UdpSocket::bind("127.0.0.1:0").unwrap();
        let mut socket = sender(&epoll, mode);
        // More than fit the submission queue at once.
        let contents: Vec<u8> = (0..=255).chain([0]).collect();

        // From here on the kernel answers GSO with EINVAL.
        sys::set_option(&socket.udp, libc::SOL_SOCKET, libc::SO_NO_CHECK, [1]).unwrap();
        socket.push(&train(&receiver, &contents), Spacing::NONE, None);
        flush(&epoll, &mut socket);
        expect_datagrams(&receiver, &contents);
        assert_eq!(
            (
                socket.counters.tx_unsegmented.get(),
                socket.counters.tx_socket.get()
            ),
            (128, 129),
            "{mode:?}"
        );

        // EIO takes a route through IPsec, so its outcome is planted.
        socket
            .sending
            .push(&train(&receiver, b"abcde"), Spacing::NONE, None);
        socket.sending.trains[0].outcome = Some(Err(Errno::IO));
        socket.settle();
        flush(&epoll, &mut socket);
        expect_datagrams(&receiver, b"abcde");
        assert_eq!(socket.counters.drop_tx_refused.get(), 0);
    }
}

#[test]
fn zero_copy_trains_that_fail_are_each_settled_once() {
    let (host, epoll) = (Host::new().unwrap(), Epoll::new());
    let _there = host.enter().unwrap();
    let receiver = UdpSocket::bind("127.0.0.1:0").unwrap();
    let mut socket = sender(
        &epoll,
        Some(UringFeatures {
            polls_napi: false,
            mode: UringMode::Cooperative,
            zero_copy_send: true,
        }),
    );
    sys::set_option(&socket.udp, libc::SOL_SOCKET, libc::SO_NO_CHECK, [1]).unwrap();
    let trains = Transmit {
        segment_size: Some(1000),
        ..train(&receiver, &[0; 128_000])
    };
    socket.push(&trains, Spacing::NONE, None);
    flush(&epoll, &mut socket);
    assert_eq!(
        (
            socket.counters.tx_unsegmented.get(),
            socket.counters.tx_socket.get()
        ),
        (128, 128)
    );
}

#[test]
fn another_thread_leaves_a_deferred_rings_sends_to_its_owner() {
    let (host, epoll) = (Host::new().unwrap(), Epoll::new());
    let _there = host.enter().unwrap();
    let receiver = UdpSocket::bind("127.0.0.1:0").unwrap();
    let mut socket = sender(&epoll, copying(UringMode::Deferred));
    socket.push(&train(&receiver, b"abcd"), Spacing::NONE, None);
    std::thread::scope(|scope| _ = scope.spawn(|| assert_eq!(socket.flush(), Backlog::Left)));
    flush(&epoll, &mut socket);
    expect_datagrams(&receiver, b"abcd");
}
