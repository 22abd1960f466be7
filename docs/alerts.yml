# Prometheus alert rules for quicpath. operate.md shows how to load them.
groups:
  - name: quicpath
    rules:
      - alert: QuicpathDown
        expr: up{job="quicpath"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot reach quicpath. Read the server's log.

      - alert: QuicpathLostFastPath
        expr: quicpath_info{backend!="xdp"} and on (job, instance) quicpath_interface_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: AF_XDP is wanted, but kernel sockets carry the traffic. `quicpath stats` tells why.

      - alert: QuicpathMissesFastPath
        expr: |
          sum by (job, instance) (rate(quicpath_worker_events_total{event="rx_socket"}[5m])) > 100
          > sum by (job, instance) (rate(quicpath_worker_events_total{event="rx_xsk"}[5m]))
          and on (job, instance) quicpath_info{backend="xdp"}
          # Handshakes and short flows always take the kernel.
          unless sum by (job, instance) (rate(quicpath_steering_total{outcome=~"pass_long_header|pass_no_lease"}[5m]))
          > 0.5 * sum by (job, instance) (rate(quicpath_worker_events_total{event="rx_socket"}[5m]))
          unless on (job, instance) quicpath_fallback{kind="bulk"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most packets arrive past AF_XDP. `quicpath stats` tells why.

      - alert: QuicpathWorkerSaturated
        expr: |
          rate(quicpath_worker_cpu_seconds_total[5m]) > 0.9
          unless on (job, instance, worker) rate(quicpath_worker_events_total{event="busy_polls"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A worker uses a whole CPU. Add workers and CPUs.

      - alert: QuicpathDropsPackets
        expr: |
          sum by (job, instance) (rate(quicpath_worker_drops_total{reason=~"rx_ring_full|rx_no_frame|rx_socket|stray"}[5m]))
          > 0.01 * sum by (job, instance) (rate(quicpath_worker_events_total{event=~"rx_xsk|rx_socket"}[5m])) + 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Workers are too slow for over 1% of the packets. Add workers and CPUs, or lift the CPU quota.

      - alert: QuicpathRefusesClients
        expr: sum by (job, instance) (rate(quicpath_budget_events_total{event=~"refused_for_.*"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Clients are refused at a limit. `quicpath stats` shows which.

      - alert: QuicpathHandshakesFail
        expr: |
          sum by (job, instance) (rate(quicpath_handshake_failures_total{reason="aborted"}[5m])) > 0.1
          > 0.1 * sum by (job, instance) (rate(quicpath_worker_events_total{event="connections_accepted"}[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 10% of the handshakes are broken off. Check the certificate and its chain.

      - alert: QuicpathServerErrors
        expr: |
          sum by (job, instance) (rate(quicpath_responses_total{status=~"5.."}[5m])) > 0.1
          > 0.01 * sum by (job, instance) (rate(quicpath_responses_total[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of the responses are server errors. Check the limits and the disk.

      - alert: QuicpathPacketLoss
        expr: rate(quicpath_packets_lost_total[5m]) > 10 > 0.05 * rate(quicpath_packets_sent_total[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the packets that are sent get lost. Check the uplink.

      - alert: QuicpathCertificateExpires
        expr: quicpath_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The certificate expires within a week. Renew it, and send SIGHUP.
