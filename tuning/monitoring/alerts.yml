# The thresholds are starting points. The group lepus-queues needs the job of that name in prometheus.yml.
groups:
  - name: lepus-node
    rules:
      - alert: LepusDown
        expr: up{job="lepus"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: LepusPeerUnreachable
        expr: rabbitmq_unreachable_cluster_peers_count > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach another node of its cluster"

      - alert: LepusQueuesWithoutMajority
        expr: lepus_queues_without_majority > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has quorum queues without a majority"

      - alert: LepusMemoryAlarm
        expr: rabbitmq_alarms_memory_used_watermark == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is short of memory, and blocks publishers"

      - alert: LepusDiskAlarm
        expr: rabbitmq_alarms_free_disk_space_watermark == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is short of disk space, and blocks publishers"

      - alert: LepusDiskStalled
        expr: lepus_disk_stalled_seconds > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a disk that does not answer"

      - alert: LepusDiskDamage
        # The counters start from 0 with the process, and may have risen before its first scrape.
        expr: >-
          sum by (instance) (lepus_log_damaged_messages_total + lepus_log_damaged_segments_total)
          > (sum by (instance) (lepus_log_damaged_messages_total offset 1h + lepus_log_damaged_segments_total offset 1h)
          or 0 * sum by (instance) (lepus_log_damaged_messages_total))
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has found damaged data on its disk"

      - alert: LepusDefinitionsStale
        expr: lepus_definitions_current == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is cut off from its cluster, and holds back publishes"

      - alert: LepusDeadLettersDropped
        expr: increase(lepus_dead_letters_dropped_total{reason!="deleted"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has dropped dead letters: {{ $labels.reason }}"

      - alert: LepusMemoryNearLimit
        expr: rabbitmq_process_resident_memory_bytes / rabbitmq_resident_memory_limit_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of its memory watermark"

      - alert: LepusDiskFilling
        expr: >-
          predict_linear(rabbitmq_disk_space_available_bytes[1h], 4 * 3600)
          < rabbitmq_disk_space_available_limit_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} will raise a disk alarm within four hours at this rate"

      - alert: LepusDescriptorsNearLimit
        expr: rabbitmq_process_open_fds / rabbitmq_process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its file descriptors"

      - alert: LepusConnectionStorm
        expr: rate(rabbitmq_connections_opened_total[2m]) > 20
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Clients open {{ $value | humanize }} connections a second to {{ $labels.instance }}"

      - alert: LepusLoginsFailing
        expr: rate(rabbitmq_auth_attempts_failed_total[2m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $value | humanize }} logins a second"

      - alert: LepusUnroutableMessages
        expr: increase(rabbitmq_global_messages_unroutable_dropped_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps dropping messages that match no binding"

      - alert: LepusShardSaturated
        expr: rate(lepus_shard_busy_seconds_total[5m]) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} is {{ $value | humanizePercentage }} busy"

      - alert: LepusSlowSyncs
        expr: histogram_quantile(0.99, rate(lepus_log_sync_duration_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Slow syncs of log {{ $labels.log }} delay confirms on {{ $labels.instance }}"

  - name: lepus-queues
    rules:
      - alert: LepusReadyGrowing
        expr: >-
          rabbitmq_detailed_queue_messages_ready > 1000
          and deriv(rabbitmq_detailed_queue_messages_ready[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }} in {{ $labels.vhost }} fills faster than it is consumed"

      - alert: LepusUnackedGrowing
        expr: >-
          rabbitmq_detailed_queue_messages_unacked > 100
          and deriv(rabbitmq_detailed_queue_messages_unacked[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Consumers of {{ $labels.queue }} in {{ $labels.vhost }} take more than they acknowledge"

      # A queue of dead letters is expected to have none.
      - alert: LepusNoConsumers
        expr: >-
          rabbitmq_detailed_queue_messages_ready > 0
          and rabbitmq_detailed_queue_consumers == 0
          unless lepus_detailed_queue_dead_letters_received_total > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }} in {{ $labels.vhost }} has messages and no consumer"

      # Dead letters that are consumed or retried as they come are no cause for alarm.
      - alert: LepusDeadLettersGrowing
        expr: >-
          increase(lepus_detailed_queue_dead_letters_received_total[15m]) > 0
          and delta(rabbitmq_detailed_queue_messages_ready[15m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Dead letters pile up in {{ $labels.queue }} in {{ $labels.vhost }}"

      - alert: LepusOldMessages
        expr: lepus_detailed_queue_oldest_message_age_seconds > 3600 and rabbitmq_detailed_queue_consumers > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Consumers of {{ $labels.queue }} in {{ $labels.vhost }} are over an hour behind"
