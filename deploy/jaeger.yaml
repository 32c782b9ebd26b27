# Jaeger v2 with its traces on disk. docker-compose.yml mounts this file, and the tests start a
# Jaeger binary from it with the JAEGER_* variables set to a temporary folder and free ports.
service:
  extensions: [jaeger_storage, jaeger_query, healthcheckv2]
  pipelines:
    # No batch processor: a span is acknowledged only once it is stored, so the sender hears of
    # a storage error and keeps its copy.
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:JAEGER_LISTEN_HOST:-127.0.0.1}:${env:JAEGER_OTLP_GRPC_PORT:-4317}
      http:
        endpoint: ${env:JAEGER_LISTEN_HOST:-127.0.0.1}:${env:JAEGER_OTLP_HTTP_PORT:-4318}

exporters:
  jaeger_storage_exporter:
    trace_storage: disk

extensions:
  jaeger_storage:
    backends:
      disk:
        badger:
          ephemeral: false
          directories:
            keys: ${env:JAEGER_DATA_DIR:-/data}/keys
            values: ${env:JAEGER_DATA_DIR:-/data}/values
          ttl:
            spans: 336h

  jaeger_query:
    storage:
      traces: disk
    enable_tracing: false
    ui:
      config_file: "${env:JAEGER_UI_CONFIG:-}"  # the path of jaeger-ui.json
    http:
      endpoint: ${env:JAEGER_LISTEN_HOST:-127.0.0.1}:${env:JAEGER_QUERY_HTTP_PORT:-16686}
    grpc:
      endpoint: 127.0.0.1:${env:JAEGER_QUERY_GRPC_PORT:-16685}

  healthcheckv2:
    use_v2: true
    http:
      endpoint: 127.0.0.1:${env:JAEGER_HEALTH_PORT:-13133}
