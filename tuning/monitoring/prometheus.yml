# Scrapes one broker for dashboard.json and alerts.yml. List each broker under `targets`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The node's totals: about 200 series, however many queues there are.
  - job_name: lepus
    static_configs: &brokers
      - targets: ["localhost:15692"]

  # Ten series a queue, and six for each replica in a cluster.
  # To watch only some vhosts, add `vhost: [NAME, ...]` to `params`.
  - job_name: lepus-queues
    metrics_path: /metrics/detailed
    params:
      family: [queue_coarse_metrics, queue_consumer_count, lepus_queue_metrics, ra_metrics]
    static_configs: *brokers
