groups:
  - name: sunward
    rules:
      - alert: SunwardAgentDown
        expr: up{job="sunward"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: "Its jobs run on. See that its service is up, and read its log."

      - alert: SunwardAgentNotReady
        expr: sunward_ready == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not ready"
          description: "Its /readyz says why, and `sunward doctor --site` how to mend it."

      - alert: SunwardRegionCutOff
        expr: min by (peer) (sunward_peer_reachable) == 0
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: "A region cannot reach {{ $labels.peer }}"
          description: "Each goes on with its own queue, and no job moves between them. Check the hub."

      - alert: SunwardPlannerSilent
        expr: sunward_planner_heard == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.region }} does not hear the planner"
          description: "Jobs still meet their deadlines, but rent sooner. Check the global agent."

      - alert: SunwardNodesMissing
        expr: sunward_nodes_missing > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cluster }} lacks {{ $value }} of its nodes"
          description: "They are paid for, and get no work."

      - alert: SunwardGpusInQuarantine
        expr: sunward_gpus_faulty > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cluster }} has {{ $value }} faulty GPUs"
          description: "`sunward fleet` names them."

      - alert: SunwardDeadlineAtRisk
        expr: increase(sunward_notifications_total{kind="at-risk"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A job of {{ $labels.region }} may miss its deadline"
          description: "Its team has been told. `sunward explain` says why it waits."

      - alert: SunwardSpendNearCap
        expr: sum by (team) (sunward_spent_usd) > 0.9 * min by (team) (sunward_cap_usd)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.team }} has spent nine tenths of its cap"
          description: "At the cap nothing more is rented, whatever the deadlines."

      - alert: SunwardBackupsFailing
        expr: increase(sunward_backup_failures_total[10m]) > 0
        for: 20m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.region }} cannot back up its record"
          description: "Its log says why."

      - alert: SunwardProviderFailing
        expr: increase(sunward_provider_failures_total[10m]) > 0
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.region }} cannot lease or release nodes"
          description: "Nodes may be costing rent. Its log says why."

      - alert: SunwardWebhookFailing
        expr: increase(sunward_webhook_failures_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The webhook {{ $labels.webhook }} has missed notifications"
          description: "The log of {{ $labels.region }} says why."

      - alert: SunwardDiskSlow
        expr: histogram_quantile(0.99, rate(sunward_commit_seconds_bucket[5m])) > 0.3
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} takes long to store its record"
          description: "Every submit and start waits for that disk."
