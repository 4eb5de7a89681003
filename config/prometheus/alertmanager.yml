# Routes by `severity`. Replace the two webhooks with your pager and your ticket queue.
route:
  receiver: tickets
  group_by: [alertname, namespace, job, upstream]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 1d
  routes:
    - matchers: [severity = page]
      receiver: pager
      repeat_interval: 4h

receivers:
  - name: pager
    webhook_configs:
      - url: http://127.0.0.1:5001/page
  - name: tickets
    webhook_configs:
      - url: http://127.0.0.1:5001/ticket

# Whoever was paged needs no ticket for the same trouble.
inhibit_rules:
  - source_matchers: [alertname = TokentapBudgetBurningFast]
    target_matchers: [alertname = TokentapBudgetBurningSlowly]
    equal: [namespace, job, upstream, slo]
  - source_matchers: [alertname = TokentapReplicaFailing]
    target_matchers: [alertname = TokentapReplicaWorse]
    equal: [namespace, job, instance, upstream]
  - source_matchers: [alertname = TokentapUpstreamHung]
    target_matchers: [alertname =~ TokentapQueueGrowing|TokentapReplica.+]
    equal: [namespace, job, instance, upstream]
  - source_matchers: [alertname = TokentapNothingRouted]
    target_matchers: [alertname = TokentapRequestsUnrouted]
    equal: [namespace, job]
