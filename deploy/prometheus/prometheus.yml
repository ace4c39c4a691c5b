global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: banditd
    # With tokens set, add:
    # authorization:
    #   credentials_file: /path/to/the/viewer-token
    static_configs:
      - targets: ["localhost:8080"] # each replica's HTTP port
