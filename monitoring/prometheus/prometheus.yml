global:
  scrape_interval: 10s
  scrape_timeout: 9s
  evaluation_interval: 10s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: shardfleet
    static_configs:
      - targets: ["monitor:9410"]
