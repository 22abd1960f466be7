//! Today's server takes over from a running release, under load.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use http::Method;
use quicpath_lab::{Lab, Process, Profile, output};
use tokio::task::JoinHandle;

use super::Release;
use crate::support::*;

const LARGE_LEN: usize = 30_000_000;
const SMALL_LEN: usize = 100_000;
/// What each client downloads between two steps of the test.
const ROUNDS: u64 = 20;

/// Clients that download `/small` again and again, and compare every byte.
#[derive(Default)]
struct Load {
    is_over: Arc<AtomicBool>,
    clients: Vec<(JoinHandle<()>, Arc<AtomicU64>)>,
}

impl Load {
    fn add<F>(&mut self, download: impl Fn() -> F + Send + 'static)
    where
        F: Future<Output = Vec<u8>> + Send,
    {
        let (is_over, count) = (self.is_over.clone(), Arc::new(AtomicU64::new(0)));
        let (counted, contents) = (count.clone(), random_bytes(SMALL_LEN));
        let task = tokio::spawn(async move {
            while !is_over.load(SeqCst) {
                assert!(download().await == contents, "a download differs");
                counted.fetch_add(1, SeqCst);
            }
        });
        self.clients.push((task, count));
    }

    async fn expect_progress(&self) {
        for (task, count) in &self.clients {
            let goal = count.load(SeqCst) + ROUNDS;
            eventually("more downloads", || {
                assert!(!task.is_finished(), "a client has failed");
                count.load(SeqCst) >= goal
            })
            .await;
        }
    }

    async fn finish(self) {
        self.is_over.store(true, SeqCst);
        for (task, _) in self.clients {
            soon(task).await.unwrap();
        }
    }
}

/// Two clients make a connection for each download. The others, which are returned, keep theirs.
async fn start_load(served: &Served) -> (Load, Vec<(Client, Http3)>) {
    served.put("small", random_bytes(SMALL_LEN));
    let (mut load, mut kept) = (Load::default(), Vec::new());
    for address in [V4, V6] {
        let host = served.lab.client.clone();
        load.add(move || {
            let client = Client::on(&host);
            async move {
                let http3 = client.http3(address).await;
                let body = http3.get("/small").await.body;
                http3.quic.close(0x100u32.into(), b"");
                body
            }
        });
    }
    for address in [V4, V6].repeat(3) {
        let client = served.client();
        let http3 = client.http3(address).await;
        kept.push((client, http3.clone()));
        load.add(move || {
            let http3 = http3.clone();
            async move { http3.get("/small").await.body }
        });
    }
    (load, kept)
}

async fn take_over_from_the_release(backend: &str, flags: &str) {
    let (_, binary) = Release::built();
    let flags = format!("{flags} --workers 2 --https --metrics --user nobody");
    let lab = Lab::with_queues(Profile::Wire, 2, 2).unwrap();
    let mut served = Served::launched(lab, &flags, |lab, _| lab.server.command(&binary));
    assert_eq!(served.process.ready_field("backend"), Some(backend));
    let mut deny = served.lab.server.command(&binary);
    output(deny.args(["sources", "--deny", "192.0.2.1"])).unwrap();

    let (contents, long) = (served.put_file(LARGE_LEN), served.http3(V4).await);
    let mut download = long.request(Method::GET, "/file").await;
    let (load, kept) = start_load(&served).await;
    load.expect_progress().await;

    // The second takeover finds the release still finishing its connections.
    let (mut old, link) = (Vec::new(), served.descriptor_info("link_id:"));
    for step in 1..=2 {
        let today = served.lab.server.command(built("quicpath"));
        let new = Process::serve(&mut served.successor(today, &flags)).unwrap();
        assert_eq!(new.ready_field("backend"), Some(backend));
        old.push(mem::replace(&mut served.process, new));
        assert_eq!(
            served.descriptor_info("link_id:"),
            link,
            "XDP was attached anew"
        );
        download.read_to(step * LARGE_LEN / 3).await.unwrap();
        load.expect_progress().await;
        // From a new port, only its ID leads a packet to the release.
        for (client, _) in &kept {
            client.change_port(&served.lab.client);
        }
        load.expect_progress().await;
    }
    download.read_to(usize::MAX).await.unwrap();
    assert!(download.body == contents, "the long download differs");
    load.finish().await;

    for http3 in kept.iter().map(|(_, http3)| http3).chain([&long]) {
        assert_eq!(http3.quic.close_reason(), None);
        http3.quic.close(0x100u32.into(), b"");
    }
    for mut process in old {
        assert!(process.wait().unwrap().success(), "{}", process.log());
    }
    expect_the_inheritance(&served);
    if backend == "xdp" {
        let connection = served.client().perf(V4).await;
        served.expect_fast_path(&connection).await;
    }
}

/// The release's other sockets and its changed sources have come to the newest server.
fn expect_the_inheritance(served: &Served) {
    assert_eq!(served.stats()["pid"], served.process.id());
    assert!(served.total("connections_accepted") >= ROUNDS);
    let sources = output(&mut served.quicpath("sources")).unwrap();
    assert_eq!(sources, "deny 192.0.2.1/32\n");
    for url in [&format!("https://{V4}/small"), "127.0.0.1:9464/healthz"] {
        let curl = format!("curl --noproxy '*' -fsSkm 50 -o /dev/null {url}");
        served.lab.server.run(&curl).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "runs in `cargo xtask release-check`"]
async fn on_xdp_no_connection_is_lost_and_no_byte_is_wrong() {
    take_over_from_the_release("xdp", XDP).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "runs in `cargo xtask release-check`"]
async fn on_uring_the_same_holds_with_retries() {
    take_over_from_the_release("uring", &format!("{URING} --retry always")).await;
}
