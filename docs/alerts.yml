# Prometheus rules for `postroad worker --metrics`. Every worker reports its queues' depths, so
# those are taken with max, and what workers did with sum.
groups:
  - name: postroad
    rules:
      - alert: PostroadWorkerNotConsuming
        expr: postroad_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The worker {{ $labels.instance }} is not consuming. Its /healthz says why."
      - alert: PostroadQueueUnwatched
        expr: >
          max by (queue) (max_over_time(postroad_ready_messages[1h]))
          unless max by (queue) (postroad_ready_messages)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.queue }} reports any more. Start one."
      - alert: PostroadQueueStalled
        expr: >
          max by (queue) (postroad_lag_messages) > 0
          unless sum by (queue) (rate(postroad_messages_total[5m])) > 0
          unless max by (queue) (postroad_limited_tenants) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Nothing of {{ $labels.queue }} is being settled. Run postroad doctor."
      - alert: PostroadFallingBehind
        expr: >
          max by (queue) (deriv(postroad_lag_messages[10m])) > 0
          and max by (queue) (postroad_lag_messages) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} keeps growing. Run postroad doctor."
      - alert: PostroadOldMessages
        expr: >
          max by (queue) (postroad_oldest_age_seconds) > 600
          unless max by (queue) (max_over_time(postroad_limited_tenants[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A message of {{ $labels.queue }} has waited for over ten minutes."
      - alert: PostroadFailing
        expr: >
          sum by (queue) (rate(postroad_messages_total{outcome=~"retried|dead"}[5m]))
          / sum by (queue) (rate(postroad_messages_total{outcome=~"ok|suspended|snoozed|retried|dead"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the attempts of {{ $labels.queue }} fail."
      - alert: PostroadDeadLetters
        expr: max by (queue) (postroad_dead_messages) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Messages were given up. Run postroad dead list {{ $labels.queue }}."
      - alert: PostroadBreakerOpen
        expr: max by (queue) (max_over_time(postroad_breaker_processes{state="open"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The breaker of {{ $labels.queue }} keeps opening. Fix its dependency."
      - alert: PostroadOutboxBacklog
        expr: max by (job) (min_over_time(postroad_outbox_messages[5m])) > 100
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Committed messages of {{ $labels.job }} are not reaching the broker."
