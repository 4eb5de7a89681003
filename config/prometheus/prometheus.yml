# Prometheus beside one tap. For more taps, add their admin addresses to `targets`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: tokentap
    static_configs:
      - targets: ["127.0.0.1:8401"]
  # The server's own metrics, for the engine's row of the overview.
  - job_name: engine
    static_configs:
      - targets: ["127.0.0.1:8000"]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
