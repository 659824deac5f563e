# Give each agent `--metrics ADDRESS`, and list the addresses in targets.json beside this file.
# `sunward up --metrics` writes such a file. The alert rules expect the scrape job to be named `sunward`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: sunward
    file_sd_configs:
      - files: [targets.json]
