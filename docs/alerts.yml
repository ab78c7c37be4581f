# Prometheus rules for the metrics on Flower's /metrics. Fit the times to your own service.
groups:
  - name: onceproof
    rules:
      - alert: OnceproofCannotBeRead
        expr: onceproof_up == 0 or absent(onceproof_up)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Flower is down or cannot read Postgres, so no other rule here can fire.

      - alert: OnceproofHasNoRelay
        expr: onceproof_relay_live == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No worker is running. Enqueued work and retries wait.

      - alert: OnceproofOutboxIsStuck
        expr: max_over_time(onceproof_outbox_age_seconds{state="due"}[2m]) > 120
        for: 5m
        labels: {severity: page}
        annotations:
          summary: The relay cannot hand a message to the broker. Run `onceproof doctor`.

      - alert: OnceproofWorkIsStuck
        expr: max_over_time(onceproof_stuck[2m]) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $value }} calls cannot go on ({{ $labels.reason }}). Run `onceproof doctor`."

      - alert: OnceproofWentBackInTime
        expr: onceproof_task_held{reason="restore"} == 1
        labels: {severity: page}
        annotations:
          summary: "Postgres has lost commits, and {{ $labels.task }} waits for a person. Run `onceproof doctor`."

      - alert: OnceproofBreakerHoldsATask
        expr: max_over_time(onceproof_task_held{reason="breaker"}[2m]) == 1
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.task }} is held by its breaker. Its provider may be down."

      - alert: OnceproofTaskIsStillPaused
        expr: onceproof_task_held{reason="paused"} == 1
        for: 4h
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.task }} is paused. `onceproof status` says by whom."

      - alert: OnceproofProviderKeepsThrottling
        expr: max_over_time(onceproof_held_rate_keys{reason="throttled"}[2m]) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: A provider keeps asking for a pause. `onceproof status` names the rate keys.

      - alert: OnceproofQueueIsSlow
        expr: onceproof_outbox_age_seconds{state="sent"} > 900
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: A message is in the broker, and no worker has claimed it.

      - alert: OnceproofOutcomesAreUnknown
        expr: onceproof_operations{state="outcome_unknown"} > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value }} operations may or may not have been applied, or have a failed undo. Settle them."

      - alert: OnceproofUnknownsAreSurging
        expr: increase(onceproof_unknowns_total[10m]) > 20
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.task }} keeps ending unknown. Its provider may be down."

      - alert: OnceproofWorkflowsKeepAborting
        expr: increase(onceproof_aborts_total[1h]) > 20
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.task }} keeps ending aborted. Run `onceproof ops list --state aborted`."

      - alert: OnceproofLateResult
        expr: increase(onceproof_late_results_total[1h]) > 0
        labels: {severity: page}
        annotations:
          summary: "A replaced attempt of {{ $labels.task }} succeeded. Check for a second effect."

      - alert: OnceproofKeysConflict
        expr: increase(onceproof_conflicts_total[1h]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.task }} was refused: its key is in use with other arguments."

      - alert: OnceproofReviewsWait
        expr: onceproof_open_reviews > 0
        for: 1d
        labels: {severity: ticket}
        annotations:
          summary: Some review has been open at every moment of the last day.

      - alert: OnceproofRunsKeepFailing
        expr: increase(onceproof_verdicts_total{verdict="failed"}[1h]) > 5
        labels: {severity: ticket}
        annotations:
          summary: The validator has failed more than five runs in an hour.
