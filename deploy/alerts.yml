groups:
  - name: killcord
    rules:
      - alert: KillcordStopNotConfirmed
        expr: max(killcord_oldest_unconfirmed_stop_age_seconds) > 60
        labels:
          severity: page
        annotations:
          summary: A stop is not confirmed, so covered work may still be running.
          description: "`killcord status` names the workers."
      - alert: KillcordLeasesCloseToLapsing
        # A healthy renewal leaves four fifths of the lease.
        expr: >
          sum(rate(killcord_lease_margin_ratio_bucket{le="0.5"}[2m]))
            / sum(rate(killcord_lease_margin_ratio_count[2m])) > 0.01
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Over 1% of renewals arrive with less than half of the lease left.
          description: Look at the store's latency, the controllers' load and the network.
      - alert: KillcordGivingNoLeases
        expr: absent(killcord_ready == 1)
        labels:
          severity: page
        annotations:
          summary: No controller can give a lease, so the fleet is held.
      - alert: KillcordStoreFillingUp
        expr: max(killcord_store_used_ratio) > 0.5
        labels:
          severity: warning
        annotations:
          summary: etcd has used over half of its quota. The fleet is held once it is full.
          description: Compact and defragment it, or raise its --quota-backend-bytes.
      - alert: KillcordAlertsLeftOut
        expr: sum(increase(killcord_truncated_alerts_total[10m])) > 0
        labels:
          severity: page
        annotations:
          summary: A notification was cut short, so some alerts stopped nothing.
          description: Raise the receiver's max_alerts, or make its groups smaller.
