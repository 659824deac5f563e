# Unit tests of the alert rules, for `promtool test rules`.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: the regions' spend is added up against a cap, and no cap is no alarm
    interval: 1m
    input_series:
      - { series: 'sunward_spent_usd{team="vision",region="a"}', values: "40 50" }
      - { series: 'sunward_spent_usd{team="vision",region="b"}', values: "45 45" }
      - { series: 'sunward_cap_usd{team="vision",region="a"}', values: "100 100" }
      - { series: 'sunward_cap_usd{team="vision",region="b"}', values: "100 100" }
      - { series: 'sunward_spent_usd{team="_fleet",region="a"}', values: "900 900" }
      - { series: 'sunward_cap_usd{team="_fleet",region="a"}', values: "Inf Inf" }
    promql_expr_test:
      - { expr: 'count by (team) (ALERTS{alertname="SunwardSpendNearCap"})', eval_time: 0m, exp_samples: [] }
      - expr: 'count by (team) (ALERTS{alertname="SunwardSpendNearCap"})'
        eval_time: 1m
        exp_samples: [{ labels: '{team="vision"}', value: 1 }]

  - name: one failed backup wakes nobody, and failures that go on do
    interval: 1m
    input_series:
      - { series: 'sunward_backup_failures_total{region="once"}', values: "0 1+0x40" }
      - { series: 'sunward_backup_failures_total{region="always"}', values: "0+1x41" }
    promql_expr_test:
      - expr: 'count by (region) (ALERTS{alertname="SunwardBackupsFailing",alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{ labels: '{region="always"}', value: 1 }]

  - name: one current second copy is enough, and a copy that was never made is not
    interval: 1m
    input_series:
      - { series: 'sunward_second_copy_timestamp_seconds{region="well",keeper="a"}', values: "0+60x10" }
      - { series: 'sunward_second_copy_timestamp_seconds{region="well",keeper="b"}', values: "0+0x10" }
      - { series: 'sunward_second_copy_timestamp_seconds{region="alone",keeper="a"}', values: "0+0x10" }
    promql_expr_test:
      - expr: 'count by (region) (ALERTS{alertname="SunwardSecondCopyBehind",alertstate="firing"})'
        eval_time: 10m
        exp_samples: [{ labels: '{region="alone"}', value: 1 }]
