//! What needs minutes, or a machine that does nothing else: `cargo xtask vm igb --filter guest::slow`.

use std::time::Duration;

use super::igb_takeovers::expect_takeovers_without_a_reset;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "runs in `cargo xtask vm igb --filter guest::slow`"]
async fn twenty_takeovers_lose_no_client_with_an_idle_timeout_of_2_s() {
    expect_takeovers_without_a_reset(20, Duration::from_secs(2)).await;
}
