# docker compose up -d                    Jaeger
# docker compose --profile tempo up -d    Jaeger, Tempo and Grafana
# Traces hold prompts and nothing here asks for a password, so every port stays on 127.0.0.1.
name: sgl-otel

services:
  jaeger:
    image: &jaeger-image cr.jaegertracing.io/jaegertracing/jaeger:2.20.0
    command: [--config, /etc/jaeger/jaeger.yaml]
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
      JAEGER_UI_CONFIG: /etc/jaeger/jaeger-ui.json
    ports:
      - 127.0.0.1:${JAEGER_OTLP_GRPC_PORT:-4317}:4317
      - 127.0.0.1:${JAEGER_OTLP_HTTP_PORT:-4318}:4318
      - 127.0.0.1:${JAEGER_QUERY_HTTP_PORT:-16686}:16686
    volumes:
      - ./deploy/jaeger.yaml:/etc/jaeger/jaeger.yaml:ro
      - ./deploy/jaeger-ui.json:/etc/jaeger/jaeger-ui.json:ro
      - jaeger-data:/data
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:13133/status"]
      interval: 5s
      timeout: 3s
      retries: 12
    depends_on:
      jaeger-volume:
        condition: service_completed_successfully
    restart: unless-stopped

  # A new volume belongs to root, and Jaeger runs as 10001.
  jaeger-volume:
    image: *jaeger-image
    user: root
    entrypoint: [chown, "10001", /data]
    network_mode: none
    volumes:
      - jaeger-data:/data

  tempo:
    profiles: [tempo]
    image: grafana/tempo:3.0.3
    command: [-target=all, -config.file=/etc/tempo.yaml]
    # Jaeger has the standard OTLP ports, and the two can run side by side.
    ports:
      - 127.0.0.1:${TEMPO_OTLP_GRPC_PORT:-14317}:4317
      - 127.0.0.1:${TEMPO_OTLP_HTTP_PORT:-14318}:4318
      - 127.0.0.1:${TEMPO_QUERY_HTTP_PORT:-3200}:3200
    volumes:
      - ./deploy/tempo.yaml:/etc/tempo.yaml:ro
      - tempo-data:/var/tempo
    restart: unless-stopped

  grafana:
    profiles: [tempo]
    image: grafana/grafana:13.0.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Admin  # Viewer cannot use Explore, and Editor is deprecated
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./deploy/grafana-datasources.yaml:/etc/grafana/provisioning/datasources/tempo.yaml:ro
    depends_on: [tempo]
    restart: unless-stopped

volumes:
  jaeger-data:
  tempo-data:
