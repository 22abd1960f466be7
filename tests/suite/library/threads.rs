//! An endpoint of the caller's is tied to no thread.

use std::{
    task::{Context, Poll, Waker},
    thread,
};

use futures_util::future::{join_all, try_join_all};
use quicpath::Backend;
use quicpath_app::perf::request;
use tokio::runtime::{self, Runtime};

use super::{expect_echoes, is_port_free, serve_echo};
use crate::support::*;

fn one_thread() -> Runtime {
    runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
}

fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[test]
fn it_serves_on_while_its_runtime_moves_from_thread_to_thread() {
    if passed_alone() {
        return;
    }
    for builder in each_back_end() {
        let (lab, runtime) = (lab(), one_thread());
        let datapath = bind(&lab, builder.workers(1));
        let endpoint = on_new_thread(|| {
            runtime.block_on(async { datapath.into_server(server_config()).unwrap() })
        });
        runtime.spawn(serve_echo(endpoint.clone()));
        for _ in 0..3 {
            on_new_thread(|| runtime.block_on(expect_echoes(&lab, 2, 100_000)));
        }
        // The end of the runtime frees the port, although the endpoint is still there.
        on_new_thread(|| drop(runtime));
        assert!(is_port_free(&lab));
        drop(endpoint);
    }
}

#[tokio::test]
async fn a_socket_that_is_dropped_on_another_thread_frees_its_port_at_once() {
    if passed_alone() {
        return;
    }
    for builder in each_back_end() {
        let lab = lab();
        let mut server = Raw::quicpath(&lab.server, builder);
        server
            .meet(&mut Raw::plain(&lab.client, "0.0.0.0:0"), V4)
            .await;
        on_new_thread(|| drop(server));
        assert!(is_port_free(&lab));
    }
}

/// After an error from sending, quinn would leave the connection's handles waiting for ever.
#[test]
fn once_its_runtime_has_ended_a_socket_counts_what_is_sent_and_fails_to_receive() {
    let (lab, runtime) = (lab(), one_thread());
    let datapath = bind(&lab, quicpath::Builder::new().workers(1));
    let monitor = datapath.monitor();
    let socket = datapath.into_sockets().unwrap().remove(0);
    let (socket, _) = runtime.block_on(async { socket.open() }).unwrap();
    drop(runtime);

    let transmit = quinn::udp::Transmit {
        destination: "10.77.0.2:5000".parse().unwrap(),
        ecn: None,
        contents: b"late",
        segment_size: None,
        src_ip: None,
    };
    socket.try_send(&transmit).unwrap();
    let counters = &monitor.stats().unwrap().workers[0];
    assert!(counters.iter().any(|it| it == ("drop_tx_refused", 1)));
    let mut cx = Context::from_waker(Waker::noop());
    let Poll::Ready(Err(error)) = socket.poll_recv(&mut cx, &mut [], &mut []) else {
        panic!("it still receives");
    };
    assert!(error.to_string().contains("runtime"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn sockets_serve_on_the_callers_multi_threaded_runtime() {
    for backend in [Backend::Xdp, Backend::Uring, Backend::Udp] {
        let lab = lab();
        let datapath = bind(&lab, xdp().backend(backend).workers(3));
        let monitor = datapath.monitor();
        for socket in datapath.into_sockets().unwrap() {
            spawn_perf(endpoint_on(socket));
        }
        let connect = async |_| Client::on(&lab.client).perf(V6).await;
        let connections = join_all((0..12).map(connect)).await;
        let transfers = async |len| {
            let requests = connections.iter().map(|it| request(it, len, len));
            soon(try_join_all(requests)).await.unwrap();
        };
        if backend == Backend::Xdp {
            expect_all_by_xdp(&lab.server, || transfers(1000)).await;
        }
        transfers(1_000_000).await;
        assert_eq!(total(&monitor, "rx_xsk") > 0, backend == Backend::Xdp);
    }
}
