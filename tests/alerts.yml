# For `promtool test rules`. Each rule must fire for the instance `bad`, and for no other.
# There is one sample a minute, so `0+60x30` is a counter that rises by one a second.
rule_files: [../docs/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="quicpath", instance="bad"}', values: 0+0x30}
      - {series: 'up{job="quicpath", instance="restarted"}', values: 1+0x28 0 0}
    alert_rule_test:
      - alertname: QuicpathDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: quicpath, instance: bad}
            exp_annotations:
              summary: Prometheus cannot reach quicpath. Read the server's log.

  - interval: 1m
    input_series:
      - {series: 'quicpath_info{job="quicpath", instance="bad", backend="udp"}', values: 1+0x30}
      - {series: 'quicpath_interface_info{job="quicpath", instance="bad"}', values: 1+0x30}
      - {series: 'quicpath_info{job="quicpath", instance="good", backend="xdp"}', values: 1+0x30}
      - {series: 'quicpath_interface_info{job="quicpath", instance="good"}', values: 1+0x30}
      - {series: 'quicpath_info{job="quicpath", instance="unwanted", backend="uring"}', values: 1+0x30}
    alert_rule_test:
      - alertname: QuicpathLostFastPath
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: quicpath, instance: bad, backend: udp}
            exp_annotations:
              summary: AF_XDP is wanted, but kernel sockets carry the traffic. `quicpath stats` tells why.

  - interval: 1m
    input_series:
      - {series: 'quicpath_info{job="quicpath", instance="bad", backend="xdp"}', values: 1+0x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="bad", event="rx_xsk"}', values: 0+6000x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="bad", event="rx_socket"}', values: 0+30000x30}
      - {series: 'quicpath_info{job="quicpath", instance="good", backend="xdp"}', values: 1+0x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="good", event="rx_xsk"}', values: 0+300000x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="good", event="rx_socket"}', values: 0+30000x30}
      - {series: 'quicpath_info{job="quicpath", instance="short", backend="xdp"}', values: 1+0x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="short", event="rx_xsk"}', values: 0+6000x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="short", event="rx_socket"}', values: 0+30000x30}
      - {series: 'quicpath_steering_total{job="quicpath", instance="short", outcome="pass_no_lease"}', values: 0+20000x30}
      - {series: 'quicpath_info{job="quicpath", instance="bulk", backend="xdp"}', values: 1+0x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="bulk", event="rx_xsk"}', values: 0+0x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="bulk", event="rx_socket"}', values: 0+30000x30}
      - {series: 'quicpath_fallback{job="quicpath", instance="bulk", kind="bulk"}', values: 1+0x30}
      - {series: 'quicpath_info{job="quicpath", instance="quiet", backend="xdp"}', values: 1+0x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="quiet", event="rx_xsk"}', values: 0+0x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="quiet", event="rx_socket"}', values: 0+300x30}
      - {series: 'quicpath_info{job="quicpath", instance="unwanted", backend="uring"}', values: 1+0x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="unwanted", event="rx_xsk"}', values: 0+0x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="unwanted", event="rx_socket"}', values: 0+30000x30}
    alert_rule_test:
      - alertname: QuicpathMissesFastPath
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: quicpath, instance: bad}
            exp_annotations:
              summary: Most packets arrive past AF_XDP. `quicpath stats` tells why.

  - interval: 1m
    input_series:
      - {series: 'quicpath_worker_cpu_seconds_total{job="quicpath", instance="bad", worker="0"}', values: 0+30x30}
      - {series: 'quicpath_worker_cpu_seconds_total{job="quicpath", instance="bad", worker="1"}', values: 0+57x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="bad", worker="1", event="busy_polls"}', values: 0+0x30}
      - {series: 'quicpath_worker_cpu_seconds_total{job="quicpath", instance="polling", worker="0"}', values: 0+60x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="polling", worker="0", event="busy_polls"}', values: 0+60000x30}
    alert_rule_test:
      - alertname: QuicpathWorkerSaturated
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: quicpath, instance: bad, worker: "1"}
            exp_annotations:
              summary: A worker uses a whole CPU. Add workers and CPUs.

  - interval: 1m
    input_series:
      - {series: 'quicpath_worker_drops_total{job="quicpath", instance="bad", reason="rx_ring_full"}', values: 0+3000x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="bad", event="rx_xsk"}', values: 0+60000x30}
      - {series: 'quicpath_worker_drops_total{job="quicpath", instance="good", reason="rx_ring_full"}', values: 0+300x30}
      - {series: 'quicpath_worker_drops_total{job="quicpath", instance="good", reason="rx_denied"}', values: 0+30000x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="good", event="rx_xsk"}', values: 0+60000x30}
    alert_rule_test:
      - alertname: QuicpathDropsPackets
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: quicpath, instance: bad}
            exp_annotations:
              summary: Workers are too slow for over 1% of the packets. Add workers and CPUs, or lift the CPU quota.

  - interval: 1m
    input_series:
      - {series: 'quicpath_budget_events_total{job="quicpath", instance="bad", event="refused_for_memory"}', values: 0+60x30}
      - {series: 'quicpath_budget_events_total{job="quicpath", instance="good", event="refused_for_memory"}', values: 9+0x30}
      - {series: 'quicpath_budget_events_total{job="quicpath", instance="good", event="slowed_for_memory"}', values: 0+60x30}
    alert_rule_test:
      - alertname: QuicpathRefusesClients
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: quicpath, instance: bad}
            exp_annotations:
              summary: Clients are refused at a limit. `quicpath stats` shows which.

  - interval: 1m
    input_series:
      - {series: 'quicpath_handshake_failures_total{job="quicpath", instance="bad", reason="aborted"}', values: 0+300x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="bad", event="connections_accepted"}', values: 0+600x30}
      - {series: 'quicpath_handshake_failures_total{job="quicpath", instance="flooded", reason="aborted"}', values: 0+30x30}
      - {series: 'quicpath_handshake_failures_total{job="quicpath", instance="flooded", reason="hello"}', values: 0+6000x30}
      - {series: 'quicpath_worker_events_total{job="quicpath", instance="flooded", event="connections_accepted"}', values: 0+600x30}
    alert_rule_test:
      - alertname: QuicpathHandshakesFail
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: quicpath, instance: bad}
            exp_annotations:
              summary: Over 10% of the handshakes are broken off. Check the certificate and its chain.

  - interval: 1m
    input_series:
      - {series: 'quicpath_responses_total{job="quicpath", instance="bad", status="503"}', values: 0+300x30}
      - {series: 'quicpath_responses_total{job="quicpath", instance="bad", status="200"}', values: 0+6000x30}
      - {series: 'quicpath_responses_total{job="quicpath", instance="good", status="503"}', values: 0+30x30}
      - {series: 'quicpath_responses_total{job="quicpath", instance="good", status="404"}', values: 0+6000x30}
    alert_rule_test:
      - alertname: QuicpathServerErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: quicpath, instance: bad}
            exp_annotations:
              summary: Over 1% of the responses are server errors. Check the limits and the disk.

  - interval: 1m
    input_series:
      - {series: 'quicpath_packets_lost_total{job="quicpath", instance="bad"}', values: 0+6000x30}
      - {series: 'quicpath_packets_sent_total{job="quicpath", instance="bad"}', values: 0+60000x30}
      - {series: 'quicpath_packets_lost_total{job="quicpath", instance="good"}', values: 0+1200x30}
      - {series: 'quicpath_packets_sent_total{job="quicpath", instance="good"}', values: 0+60000x30}
      - {series: 'quicpath_packets_lost_total{job="quicpath", instance="quiet"}', values: 0+60x30}
      - {series: 'quicpath_packets_sent_total{job="quicpath", instance="quiet"}', values: 0+120x30}
    alert_rule_test:
      - alertname: QuicpathPacketLoss
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: quicpath, instance: bad}
            exp_annotations:
              summary: Over 5% of the packets that are sent get lost. Check the uplink.

  - interval: 1m
    input_series:
      - {series: 'quicpath_certificate_expiry_timestamp_seconds{job="quicpath", instance="bad"}', values: 500000+0x30}
      - {series: 'quicpath_certificate_expiry_timestamp_seconds{job="quicpath", instance="good"}', values: 700000+0x30}
    alert_rule_test:
      - alertname: QuicpathCertificateExpires
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: quicpath, instance: bad}
            exp_annotations:
              summary: The certificate expires within a week. Renew it, and send SIGHUP.
