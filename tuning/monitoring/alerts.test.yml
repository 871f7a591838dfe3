# promtool test rules tuning/monitoring/alerts.test.yml
# In each case one broker, shard or queue is in trouble and the others must raise nothing.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a broker that misses one scrape is not down
    interval: 1m
    input_series:
      - {series: 'up{instance="a", job="lepus"}', values: 1 0x5}
      - {series: 'up{instance="b", job="lepus"}', values: 1 0 1x4}
    alert_rule_test:
      - {alertname: LepusDown, eval_time: 1m, exp_alerts: []}
      - alertname: LepusDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical, job: lepus}
            exp_annotations: {summary: a does not answer scrapes}

  - name: a hung disk and damage fire at once and clear
    interval: 1m
    input_series:
      - {series: 'lepus_disk_stalled_seconds{instance="a"}', values: 0 15 0}
      - {series: 'lepus_log_damaged_messages_total{instance="a", log="0"}', values: 1x70}
      - {series: 'lepus_log_damaged_segments_total{instance="a", log="0"}', values: 0x70}
      - {series: 'lepus_log_damaged_messages_total{instance="b", log="0"}', values: 0x70}
      - {series: 'lepus_log_damaged_segments_total{instance="b", log="0"}', values: 0x70}
    alert_rule_test:
      - alertname: LepusDiskStalled
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: a has a disk that does not answer}
      - {alertname: LepusDiskStalled, eval_time: 2m, exp_alerts: []}
      - alertname: LepusDiskDamage
        eval_time: 0m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: a has found damaged data on its disk}
      - {alertname: LepusDiskDamage, eval_time: 65m, exp_alerts: []}

  - name: stale definitions and drops that nobody asked for
    interval: 1m
    input_series:
      - {series: 'lepus_definitions_current{instance="a"}', values: 1 0 0 0}
      - {series: 'lepus_definitions_current{instance="b"}', values: 1 1 1 0}
      - {series: 'lepus_dead_letters_dropped_total{instance="a", reason="refused"}', values: 0 0 2 2}
      - {series: 'lepus_dead_letters_dropped_total{instance="a", reason="deleted"}', values: 0 0 2 2}
    alert_rule_test:
      - alertname: LepusDefinitionsStale
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "a is cut off from its cluster, and holds back publishes"}
      - alertname: LepusDeadLettersDropped
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, reason: refused, severity: warning}
            exp_annotations: {summary: "a has dropped dead letters: refused"}

  - name: alarms fire at once and clear
    interval: 1m
    input_series:
      - {series: 'rabbitmq_alarms_memory_used_watermark{instance="a"}', values: 0 1 0}
      - {series: 'rabbitmq_alarms_memory_used_watermark{instance="b"}', values: 0x2}
      - {series: 'rabbitmq_alarms_free_disk_space_watermark{instance="a"}', values: 0 0 1}
      - {series: 'rabbitmq_alarms_free_disk_space_watermark{instance="b"}', values: 0x2}
    alert_rule_test:
      - {alertname: LepusMemoryAlarm, eval_time: 0m, exp_alerts: []}
      - {alertname: LepusMemoryAlarm, eval_time: 2m, exp_alerts: []}
      - alertname: LepusMemoryAlarm
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "a is short of memory, and blocks publishers"}
      - {alertname: LepusDiskAlarm, eval_time: 1m, exp_alerts: []}
      - alertname: LepusDiskAlarm
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "a is short of disk space, and blocks publishers"}

  - name: resources run short
    interval: 1m
    input_series:
      - {series: 'rabbitmq_process_resident_memory_bytes{instance="a"}', values: 95x20}
      - {series: 'rabbitmq_process_resident_memory_bytes{instance="b"}', values: 85x20}
      - {series: 'rabbitmq_resident_memory_limit_bytes{instance="a"}', values: 100x20}
      - {series: 'rabbitmq_resident_memory_limit_bytes{instance="b"}', values: 100x20}
      - {series: 'rabbitmq_process_open_fds{instance="a"}', values: 90x20}
      - {series: 'rabbitmq_process_open_fds{instance="b"}', values: 70x20}
      - {series: 'rabbitmq_process_max_fds{instance="a"}', values: 100x20}
      - {series: 'rabbitmq_process_max_fds{instance="b"}', values: 100x20}
      - {series: 'rabbitmq_disk_space_available_bytes{instance="a"}', values: 1000-5x20}
      - {series: 'rabbitmq_disk_space_available_bytes{instance="b"}', values: 1000-1x20}
      - {series: 'rabbitmq_disk_space_available_limit_bytes{instance="a"}', values: 50x20}
      - {series: 'rabbitmq_disk_space_available_limit_bytes{instance="b"}', values: 50x20}
    alert_rule_test:
      - {alertname: LepusMemoryNearLimit, eval_time: 9m, exp_alerts: []}
      - alertname: LepusMemoryNearLimit
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: a is at 95% of its memory watermark}
      - {alertname: LepusDescriptorsNearLimit, eval_time: 4m, exp_alerts: []}
      - alertname: LepusDescriptorsNearLimit
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: a uses 90% of its file descriptors}
      - {alertname: LepusDiskFilling, eval_time: 10m, exp_alerts: []}
      - alertname: LepusDiskFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: a will raise a disk alarm within four hours at this rate}

  - name: one rush of reconnections is no storm
    interval: 1m
    input_series:
      - {series: 'rabbitmq_connections_opened_total{instance="a"}', values: 0+3000x10}
      - {series: 'rabbitmq_connections_opened_total{instance="b"}', values: 0x4 9000x5}
    alert_rule_test:
      - {alertname: LepusConnectionStorm, eval_time: 2m, exp_alerts: []}
      - alertname: LepusConnectionStorm
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: Clients open 50 connections a second to a}

  - name: clients keep making a mistake
    interval: 1m
    input_series:
      - {series: 'rabbitmq_auth_attempts_failed_total{instance="a"}', values: 0+120x15}
      - {series: 'rabbitmq_auth_attempts_failed_total{instance="b"}', values: 0+1x15}
      - {series: 'rabbitmq_global_messages_unroutable_dropped_total{instance="a"}', values: 0+1x15}
      - {series: 'rabbitmq_global_messages_unroutable_dropped_total{instance="b"}', values: 0 1x14}
    alert_rule_test:
      - {alertname: LepusLoginsFailing, eval_time: 4m, exp_alerts: []}
      - alertname: LepusLoginsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: a refuses 2 logins a second}
      - {alertname: LepusUnroutableMessages, eval_time: 9m, exp_alerts: []}
      - alertname: LepusUnroutableMessages
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: a keeps dropping messages that match no binding}

  - name: a shard or its disk is at its limit
    interval: 1m
    input_series:
      - {series: 'lepus_shard_busy_seconds_total{instance="a", shard="1"}', values: 0+54x20}
      - {series: 'lepus_shard_busy_seconds_total{instance="b", shard="1"}', values: 0+30x20}
      - {series: 'lepus_log_sync_duration_seconds_bucket{instance="a", log="1", le="0.1"}', values: 0+90x20}
      - {series: 'lepus_log_sync_duration_seconds_bucket{instance="b", log="1", le="0.1"}', values: 0+100x20}
      - {series: 'lepus_log_sync_duration_seconds_bucket{instance="a", log="1", le="1"}', values: 0+100x20}
      - {series: 'lepus_log_sync_duration_seconds_bucket{instance="b", log="1", le="1"}', values: 0+100x20}
      - {series: 'lepus_log_sync_duration_seconds_bucket{instance="a", log="1", le="+Inf"}', values: 0+100x20}
      - {series: 'lepus_log_sync_duration_seconds_bucket{instance="b", log="1", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: LepusShardSaturated, eval_time: 9m, exp_alerts: []}
      - alertname: LepusShardSaturated
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, shard: "1", severity: warning}
            exp_annotations: {summary: Shard 1 of a is 90% busy}
      - {alertname: LepusSlowSyncs, eval_time: 9m, exp_alerts: []}
      - alertname: LepusSlowSyncs
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, log: "1", severity: warning}
            exp_annotations: {summary: Slow syncs of log 1 delay confirms on a}

  - name: only a deep queue that grows is falling behind
    interval: 1m
    input_series:
      - {series: 'rabbitmq_detailed_queue_messages_ready{vhost="shop", queue="growing"}', values: 2000+100x30}
      - {series: 'rabbitmq_detailed_queue_messages_ready{vhost="shop", queue="level"}', values: 5000x30}
      - {series: 'rabbitmq_detailed_queue_messages_ready{vhost="shop", queue="draining"}', values: 9000-100x30}
      - {series: 'rabbitmq_detailed_queue_messages_ready{vhost="shop", queue="shallow"}', values: 0+10x30}
    alert_rule_test:
      - {alertname: LepusReadyGrowing, eval_time: 10m, exp_alerts: []}
      - alertname: LepusReadyGrowing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {vhost: shop, queue: growing, severity: warning}
            exp_annotations: {summary: Queue growing in shop fills faster than it is consumed}

  - name: a full prefetch is no leak
    interval: 1m
    input_series:
      - {series: 'rabbitmq_detailed_queue_messages_unacked{vhost="shop", queue="leaking"}', values: 200+10x30}
      - {series: 'rabbitmq_detailed_queue_messages_unacked{vhost="shop", queue="full"}', values: 500x30}
    alert_rule_test:
      - {alertname: LepusUnackedGrowing, eval_time: 10m, exp_alerts: []}
      - alertname: LepusUnackedGrowing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {vhost: shop, queue: leaking, severity: warning}
            exp_annotations: {summary: Consumers of leaking in shop take more than they acknowledge}

  - name: empty queues and dead letters need no consumer
    interval: 1m
    input_series:
      - {series: 'rabbitmq_detailed_queue_messages_ready{vhost="shop", queue="forsaken"}', values: 5x15}
      - {series: 'rabbitmq_detailed_queue_messages_ready{vhost="shop", queue="served"}', values: 5x15}
      - {series: 'rabbitmq_detailed_queue_messages_ready{vhost="shop", queue="empty"}', values: 0x15}
      - {series: 'rabbitmq_detailed_queue_messages_ready{vhost="shop", queue="dead"}', values: 5x15}
      - {series: 'rabbitmq_detailed_queue_consumers{vhost="shop", queue="forsaken"}', values: 1 0x14}
      - {series: 'rabbitmq_detailed_queue_consumers{vhost="shop", queue="served"}', values: 1x15}
      - {series: 'rabbitmq_detailed_queue_consumers{vhost="shop", queue="empty"}', values: 0x15}
      - {series: 'rabbitmq_detailed_queue_consumers{vhost="shop", queue="dead"}', values: 0x15}
      - {series: 'lepus_detailed_queue_dead_letters_received_total{vhost="shop", queue="forsaken"}', values: 0x15}
      - {series: 'lepus_detailed_queue_dead_letters_received_total{vhost="shop", queue="dead"}', values: 5x15}
    alert_rule_test:
      - {alertname: LepusNoConsumers, eval_time: 10m, exp_alerts: []}
      - alertname: LepusNoConsumers
        eval_time: 11m
        exp_alerts:
          - exp_labels: {vhost: shop, queue: forsaken, severity: warning}
            exp_annotations: {summary: Queue forsaken in shop has messages and no consumer}

  - name: dead letters count only while they pile up
    interval: 1m
    input_series:
      - {series: 'lepus_detailed_queue_dead_letters_received_total{vhost="shop", queue="piling"}', values: 0+1x20}
      - {series: 'lepus_detailed_queue_dead_letters_received_total{vhost="shop", queue="handled"}', values: 0+1x20}
      - {series: 'lepus_detailed_queue_dead_letters_received_total{vhost="shop", queue="old"}', values: 9x20}
      - {series: 'lepus_detailed_queue_dead_letters_received_total{vhost="shop", queue="work"}', values: 0x20}
      - {series: 'rabbitmq_detailed_queue_messages_ready{vhost="shop", queue="piling"}', values: 0+1x20}
      - {series: 'rabbitmq_detailed_queue_messages_ready{vhost="shop", queue="handled"}', values: 0x20}
      - {series: 'rabbitmq_detailed_queue_messages_ready{vhost="shop", queue="old"}', values: 9x20}
      - {series: 'rabbitmq_detailed_queue_messages_ready{vhost="shop", queue="work"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: LepusDeadLettersGrowing, eval_time: 4m, exp_alerts: []}
      - alertname: LepusDeadLettersGrowing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {vhost: shop, queue: piling, severity: warning}
            exp_annotations: {summary: Dead letters pile up in piling in shop}

  - name: a quick restart is no outage
    interval: 1m
    input_series:
      - {series: 'rabbitmq_unreachable_cluster_peers_count{instance="mq1"}', values: 0 1 0 2 2 2}
      - {series: 'lepus_queues_without_majority{instance="mq1"}', values: 0 0 0 7 7 7}
    alert_rule_test:
      - {alertname: LepusPeerUnreachable, eval_time: 2m, exp_alerts: []}
      - alertname: LepusPeerUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: mq1, severity: warning}
            exp_annotations: {summary: mq1 cannot reach another node of its cluster}
      - alertname: LepusQueuesWithoutMajority
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: mq1, severity: critical}
            exp_annotations: {summary: mq1 has quorum queues without a majority}

  - name: age counts where there are consumers
    interval: 1m
    input_series:
      - {series: 'lepus_detailed_queue_oldest_message_age_seconds{vhost="shop", queue="behind"}', values: 3500+60x10}
      - {series: 'lepus_detailed_queue_oldest_message_age_seconds{vhost="shop", queue="parked"}', values: 3500+60x10}
      - {series: 'lepus_detailed_queue_oldest_message_age_seconds{vhost="shop", queue="fresh"}', values: 2x10}
      - {series: 'rabbitmq_detailed_queue_consumers{vhost="shop", queue="behind"}', values: 1x10}
      - {series: 'rabbitmq_detailed_queue_consumers{vhost="shop", queue="parked"}', values: 0x10}
      - {series: 'rabbitmq_detailed_queue_consumers{vhost="shop", queue="fresh"}', values: 1x10}
    alert_rule_test:
      - {alertname: LepusOldMessages, eval_time: 5m, exp_alerts: []}
      - alertname: LepusOldMessages
        eval_time: 10m
        exp_alerts:
          - exp_labels: {vhost: shop, queue: behind, severity: warning}
            exp_annotations: {summary: Consumers of behind in shop are over an hour behind}
