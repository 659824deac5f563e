groups:
  - name: sunward
    rules:
      - alert: SunwardAgentDown
        expr: up{job="sunward"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not responding"
          description: "Running jobs continue. Check that the agent's service is running, and read its log."

      - alert: SunwardAgentNotReady
        expr: sunward_ready == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not ready"
          description: "The agent's /readyz returns the reason. Run `sunward doctor --site` for advice on fixing it."

      - alert: SunwardRegionCutOff
        expr: min by (peer) (sunward_peer_reachable) == 0
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: "A region cannot reach {{ $labels.peer }}"
          description: "Each region keeps running its own queue, but no job can move between them. Check the NATS hub."

      - alert: SunwardPlannerSilent
        expr: sunward_planner_heard == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.region }} receives no advice from the planner"
          description: "Jobs still meet their deadlines, but the region rents nodes sooner. Check the planner (the agent `global`)."

      - alert: SunwardNodesMissing
        expr: sunward_nodes_missing > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cluster }} is missing {{ $value }} of its nodes"
          description: "The missing nodes are paid for, but cannot run jobs. Check their node agents."

      - alert: SunwardGpusInQuarantine
        expr: sunward_gpus_faulty > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cluster }} has {{ $value }} faulty GPUs"
          description: "Run `sunward fleet` to see which GPUs are faulty."

      - alert: SunwardDeadlineAtRisk
        expr: increase(sunward_notifications_total{kind="at-risk"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A job of {{ $labels.region }} may miss its deadline"
          description: "The job's team has been notified. Run `sunward explain` to see why the job is waiting."

      - alert: SunwardSpendNearCap
        expr: sum by (team) (sunward_spent_usd) > 0.9 * min by (team) (sunward_cap_usd)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.team }} has spent over 90% of its cap"
          description: "When the cap is reached, Sunward rents no more nodes, even if jobs will miss their deadlines."

      - alert: SunwardBackupsFailing
        expr: increase(sunward_backup_failures_total[10m]) > 0
        for: 20m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.region }} cannot back up its state database"
          description: "The region's log has the cause."

      - alert: SunwardProviderFailing
        expr: increase(sunward_provider_failures_total[10m]) > 0
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.region }} cannot lease or release nodes"
          description: "Nodes that could not be released may still be costing rent. The region's log has the cause."

      - alert: SunwardWebhookFailing
        expr: increase(sunward_webhook_failures_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The webhook {{ $labels.webhook }} has missed notifications"
          description: "The log of {{ $labels.region }} has the cause."

      - alert: SunwardDiskSlow
        expr: histogram_quantile(0.99, rate(sunward_commit_seconds_bucket[5m])) > 0.3
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is slow to write its state to disk"
          description: "Every job submission and job start waits for a write to that disk."

      - alert: SunwardStoreRefusing
        expr: sunward_store_refusing == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The store of {{ $labels.region }} is full or failing"
          description: "Jobs that end wait to store their files. Run `sunward fleet`, and follow the runbook for a full disk."

      - alert: SunwardTeamNearStorageQuota
        expr: sunward_team_storage_bytes > 0.9 * sunward_team_storage_quota_bytes
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.team }} has used over 90% of its storage in {{ $labels.region }}"
          description: "At the quota, its jobs wait to store their files. The team can free space with `sunward purge`."

      - alert: SunwardStateDiskLow
        expr: sunward_state_disk_free_ratio < 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The disk of the state database of {{ $labels.region }} is over 90% full"
          description: "The region stops once the disk and its own reserve are used up. Follow the runbook for a full disk."

      - alert: SunwardSecondCopyBehind
        expr: time() - max by (region) (sunward_second_copy_timestamp_seconds) > 60
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "No other region has a current copy of the state database of {{ $labels.region }}"
          description: "The loss of its disk would lose recent jobs. Run `sunward doctor --site` there."

      - alert: SunwardSecondCopyImpossible
        expr: sunward_second_copy_impossible == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.region }} has no lawful place for a second copy of some of its jobs"
          description: "Run `sunward doctor --site` there, to see which jobs and what to change."

      - alert: SunwardStandbyBehind
        expr: (time() - sunward_standby_timestamp_seconds > 60) and sunward_standing_by == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The standby {{ $labels.instance }} is not following its leader"
          description: "It cannot take over. Its log has the cause, which is usually the store."

      - alert: SunwardFileCopiesFailing
        expr: increase(sunward_file_copy_failures_total[20m]) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.region }} cannot copy jobs' files to or from a second region"
          description: "Those files exist in one region only. The region's log has the cause."

      - alert: SunwardNodesUnhealthy
        expr: sunward_nodes_unhealthy > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} nodes of {{ $labels.cluster }} have taken themselves out of service"
          description: "Run `sunward fleet` to see which nodes, and why."
