global:
  scrape_interval: 5s
  evaluation_interval: 30s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: kvhome
    authorization: {credentials_file: /run/secrets/admin_token}
    static_configs:
      - targets: ["gateway:8001"]
