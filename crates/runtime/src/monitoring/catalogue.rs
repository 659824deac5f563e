//! The name and help text of every metric.

pub(super) const COUNTERS: &[(&str, &str)] = &[
    ("sunward_messages_sent_total", "Messages sent to other agents."),
    (
        "sunward_messages_dropped_total",
        "Messages dropped while NATS was down or slow. The agent resends any that are still needed.",
    ),
    ("sunward_records_written_total", "Records made durable."),
    ("sunward_requests_total", "API requests, by outcome."),
    (
        "sunward_notifications_total",
        "Notifications that a job or array submitted here ended or became at risk, by kind.",
    ),
    ("sunward_webhook_failures_total", "Notifications that could not be delivered to a webhook."),
    ("sunward_backup_failures_total", "Backups that failed."),
    ("sunward_file_copy_failures_total", "Copies of jobs' files to a second region that failed."),
    ("sunward_provider_failures_total", "Calls to a provider that failed or met a quota."),
    ("sunward_provider_sold_out_total", "Requests for a node that a provider refused as sold out."),
    ("sunward_forecast_notices_total", "Notices of unusual demand, and of changes of the forecast's model."),
    ("sunward_store_bytes_written_total", "Bytes of chunks written to the region's store."),
];

pub(super) const GAUGES: &[(&str, &str)] = &[
    ("sunward_build_info", "Always 1, with the version as a label."),
    ("sunward_ready", "1 while /readyz reports that the agent is ready."),
    ("sunward_jobs_pending", "Jobs that wait for capacity in the region."),
    ("sunward_jobs_running", "Jobs that run in the region."),
    ("sunward_jobs_departing", "Jobs on their way to another region, up to 100."),
    ("sunward_nodes_ready", "Nodes that accept jobs, by cluster."),
    ("sunward_nodes_missing", "Paid-for nodes that are not up, by cluster."),
    ("sunward_nodes_unhealthy", "Nodes that have taken themselves out of service, by cluster."),
    ("sunward_gpus_ready", "GPUs on ready nodes, by cluster."),
    ("sunward_gpus_used", "GPUs that jobs hold, by cluster."),
    ("sunward_gpus_faulty", "GPUs in quarantine, by cluster, up to 100."),
    (
        "sunward_gpus_forecast",
        "The forecast GPU demand, in this hour, of jobs that have not been submitted yet.",
    ),
    ("sunward_gpu_hour_usd", "The price of one GPU-hour, by cluster."),
    ("sunward_team_gpus_used", "GPUs that a team's jobs hold in the region."),
    ("sunward_team_gpus_share", "Paid-for GPUs that a team is entitled to reclaim in the region."),
    (
        "sunward_spent_usd",
        "The region's rent and egress in this cap period, by team. The team _fleet is the total.",
    ),
    ("sunward_cap_usd", "The spending cap for all regions together, by team."),
    ("sunward_planner_heard", "0 while the region expects advice from the planner and receives none."),
    ("sunward_peer_reachable", "1 if the peer region answered this region's latest request."),
    ("sunward_backup_timestamp_seconds", "When the last backup was taken."),
    (
        "sunward_second_copy_timestamp_seconds",
        "The time up to which a keeper has every commit of the region.",
    ),
    (
        "sunward_second_copy_impossible",
        "1 if the topology has no lawful place for a second copy of some jobs.",
    ),
    (
        "sunward_standby_timestamp_seconds",
        "When this machine last applied an entry of the shared log as a standby.",
    ),
    ("sunward_standing_by", "1 while this machine stands by for the region's other machine."),
    ("sunward_state_disk_free_ratio", "The fraction of the state database's disk that is free."),
    ("sunward_store_refusing", "1 while the region's store is full or failing."),
    ("sunward_store_free_bytes", "The free space on the store's disk, unless the store is a bucket."),
    ("sunward_team_storage_bytes", "What a team's files and logs take in the region's store."),
    ("sunward_team_storage_quota_bytes", "A team's quota in the region's store."),
    ("sunward_node_attempts", "Attempts on the node."),
    ("sunward_gpu_memory_bytes", "Memory in use on a GPU."),
    ("sunward_gpu_utilisation", "The fraction of the time in which a GPU is computing."),
];

pub(super) const HISTOGRAMS: &[(&str, &str)] = &[
    ("sunward_step_seconds", "How long an actor took to handle one input."),
    ("sunward_commit_seconds", "How long a group of records took to become durable."),
];
