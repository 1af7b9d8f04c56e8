# Alert rules for the metrics of `hangless status --prometheus`, taken about once a minute on every host.
# The thresholds suit jobs whose steps take seconds. Change them in your own copy.
groups:
  - name: hangless
    rules:
      # It compares times, so it fires for a series' first sample, and never because a series has gone.
      - alert: HanglessVerdict
        expr: time() - hangless_last_verdict_timestamp_seconds < 15 * 60
        labels:
          severity: critical
        annotations:
          summary: >-
            A job of {{ $labels.user }} got the verdict {{ $labels.cause }}
            (points to: {{ $labels.points_to }}). Run hangless explain on {{ $labels.instance }}.

      # Each restart of a job is recorded on one of its hosts, and not always on the same.
      - alert: HanglessManyRestarts
        expr: sum by (user) (hangless_recent_restarts) >= 3
        labels:
          severity: warning
        annotations:
          summary: Jobs of {{ $labels.user }} were restarted {{ $value }} times in the last hour.

      - alert: HanglessLongWait
        expr: hangless_job_longest_wait_seconds > 5 * 60 unless hangless_job_grace_seconds > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            A rank of {{ $labels.user }} has waited for {{ $value | humanizeDuration }}.
            Run hangless status {{ $labels.job_name }} on {{ $labels.instance }}.

      # Side groups and helpers have a role, and may rest for long. A job that waits gets the alert above.
      - alert: HanglessNoProgress
        expr: >-
          hangless_job_quiet_seconds{job_role=""} > 30 * 60
          unless hangless_job_grace_seconds > 0
          unless hangless_job_longest_wait_seconds > 5 * 60
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            A job of {{ $labels.user }} has made no call for {{ $value | humanizeDuration }}.
            Run hangless status {{ $labels.job_name }} --stacks on {{ $labels.instance }}.

      - alert: HanglessStraggler
        expr: hangless_job_straggler_rank and hangless_job_straggler_cost_ratio > 0.2
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Rank {{ $value }} costs a job of {{ $labels.user }} over a fifth of its time.
            Run hangless status {{ $labels.job_name }} on {{ $labels.instance }}.

      # The textfile collector goes on serving a file that nobody writes any more.
      - alert: HanglessMetricsStale
        expr: time() - hangless_collected_timestamp_seconds > 10 * 60
        labels:
          severity: warning
        annotations:
          summary: The metrics of {{ $labels.user }} on {{ $labels.instance }} are no longer being written.

      - alert: HanglessMetricsIncomplete
        expr: hangless_read_problems > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Some jobs or events of {{ $labels.user }} cannot be read.
            Run hangless status --prometheus on {{ $labels.instance }}, and see its warnings.
