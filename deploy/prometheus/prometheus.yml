# Scrapes `reach dev` on its default ports.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - rules.yml
scrape_configs:
  - job_name: agent-reach
    static_configs:
      - targets: [127.0.0.1:7701, 127.0.0.1:7703, 127.0.0.1:7705, 127.0.0.1:7707, 127.0.0.1:7709]
