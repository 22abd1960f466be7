//! Faults that only the socket's owner can provoke, on each driver.

use std::{future::poll_fn, time::Duration};

use quicpath_lab::Host;

use super::{uring::Mode, *};

fn sender(mode: Option<Mode>) -> (KernelSocket, Arc<UdpSocket>) {
    sender_with(mode, false)
}

fn sender_with(mode: Option<Mode>, zero_copy_send: bool) -> (KernelSocket, Arc<UdpSocket>) {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let features = mode.map(|mode| Features {
        mode,
        zero_copy_send,
    });
    let ring = features.map(|features| IdleRing::new(&socket, features).unwrap());
    let (state, socket) = (KernelSocket::prepare(&socket).unwrap(), Arc::new(socket));
    (
        KernelSocket::open(socket.clone(), state, ring).unwrap(),
        socket,
    )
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
        src_ip: None,
    }
}

fn expect_datagrams(receiver: &UdpSocket, contents: &[u8]) {
    for expected in contents.chunks(2) {
        let mut datagram = [0; 100];
        let len = receiver.recv(&mut datagram).unwrap();
        assert_eq!(&datagram[..len], expected);
    }
}

async fn flush(socket: &mut KernelSocket, counters: &LaneCounters) {
    while !socket.flush(counters, &mut |_| false) {
        poll_fn(|cx| socket.poll_unblocked(cx, counters))
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn a_train_that_gso_refuses_is_sent_again_unsegmented() {
    let host = Host::new().unwrap();
    let _there = host.enter().unwrap();
    for mode in [
        None,
        Some(Mode::Deferred),
        Some(Mode::Cooperative),
        Some(Mode::Polled),
    ] {
        let (receiver, counters) = (
            UdpSocket::bind("127.0.0.1:0").unwrap(),
            LaneCounters::default(),
        );
        let (mut socket, udp) = sender(mode);
        // More than fit the submission queue at once.
        let contents: Vec<u8> = (0..=255).chain([0]).collect();

        // From here on the kernel answers GSO with EINVAL.
        sys::set_option(&udp, libc::SOL_SOCKET, libc::SO_NO_CHECK, [1]).unwrap();
        socket.push(&train(&receiver, &contents), Spacing::NONE);
        flush(&mut socket, &counters).await;
        expect_datagrams(&receiver, &contents);
        assert_eq!(
            (counters.tx_unsegmented.get(), counters.tx_socket.get()),
            (128, 129),
            "{mode:?}"
        );

        // EIO takes a route through IPsec, so its outcome is planted.
        socket
            .sending
            .push(&train(&receiver, b"abcde"), Spacing::NONE);
        socket.sending.trains[0].outcome = Some(Err(Errno::IO));
        socket.settle(&counters, &mut |_| false);
        flush(&mut socket, &counters).await;
        expect_datagrams(&receiver, b"abcde");
        assert_eq!(counters.drop_tx_refused.get(), 0);
    }
}

#[tokio::test]
async fn zero_copy_trains_that_fail_are_each_settled_once() {
    let host = Host::new().unwrap();
    let _there = host.enter().unwrap();
    let (receiver, counters) = (
        UdpSocket::bind("127.0.0.1:0").unwrap(),
        LaneCounters::default(),
    );
    let (mut socket, udp) = sender_with(Some(Mode::Cooperative), true);
    sys::set_option(&udp, libc::SOL_SOCKET, libc::SO_NO_CHECK, [1]).unwrap();
    let trains = Transmit {
        segment_size: Some(1000),
        ..train(&receiver, &[0; 128_000])
    };
    socket.push(&trains, Spacing::NONE);
    flush(&mut socket, &counters).await;
    assert_eq!(
        (counters.tx_unsegmented.get(), counters.tx_socket.get()),
        (128, 128)
    );
}

#[tokio::test]
async fn another_thread_leaves_a_deferred_rings_sends_to_its_owner() {
    let host = Host::new().unwrap();
    let _there = host.enter().unwrap();
    let (receiver, counters) = (
        UdpSocket::bind("127.0.0.1:0").unwrap(),
        LaneCounters::default(),
    );
    let (mut socket, _udp) = sender(Some(Mode::Deferred));
    socket.push(&train(&receiver, b"abcd"), Spacing::NONE);
    std::thread::scope(|scope| {
        _ = scope.spawn(|| assert!(!socket.flush(&counters, &mut |_| false)))
    });
    flush(&mut socket, &counters).await;
    expect_datagrams(&receiver, b"abcd");
}
