# Give each agent `--metrics ADDRESS`, and list the addresses in targets.json beside this file.
# `sunward up --metrics` writes such a file, and compose-targets.json is the one for the Compose fleet.
# List both machines of a region that has a standby. The alert rules expect the scrape job to be named `sunward`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: sunward
    file_sd_configs:
      - files: [targets.json]
