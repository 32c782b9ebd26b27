# Tempo 3 as one process with its traces on disk. Its size limits are raised or lifted so that
# prompts are kept whole.
server:
  http_listen_port: 3200
  # A trace passes from the querier to the query frontend as one message (default 16 MiB).
  grpc_server_max_recv_msg_size: 104857600
  grpc_server_max_send_msg_size: 104857600

query_frontend:
  query_end_cutoff: 0s  # by default a search leaves out the last 30 s

live_store:
  fail_on_high_lag: false  # it needs that cutoff, and one process has no queue to lag behind
  wal:
    # By default, a span that arrives over 2 minutes late, as after an outage or from
    # `sgl-otel push`, is missed by a search whose range ends before it arrived.
    ingestion_time_range_slack: 336h

querier:
  frontend_worker:
    grpc_client_config:
      max_send_msg_size: 104857600

distributor:
  max_attribute_bytes: 0  # by default every value is cut at 2,048 bytes
  receivers:
    otlp:
      protocols:
        grpc:
          endpoint: 0.0.0.0:4317
        http:
          endpoint: 0.0.0.0:4318

overrides:
  defaults:
    global:
      max_bytes_per_trace: 0  # by default spans past 5 MB are acknowledged, then dropped

storage:
  trace:
    backend: local
    local:
      path: /var/tempo/blocks
    wal:
      path: /var/tempo/wal

usage_report:
  reporting_enabled: false
