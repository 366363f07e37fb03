rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: killcord_ready, values: 1x5 0x5 }
      - { series: killcord_oldest_unconfirmed_stop_age_seconds, values: 0x5 70+60x5 }
      - { series: killcord_lease_margin_ratio_count, values: 0+1000x11 }
      - { series: 'killcord_lease_margin_ratio_bucket{le="0.5"}', values: 0+1x5 100+100x5 }
      - { series: killcord_store_used_ratio, values: 0.4x5 0.6x5 }
      - { series: killcord_truncated_alerts_total, values: 0x5 7x5 }
    promql_expr_test:
      - { expr: count(ALERTS), eval_time: 5m, exp_samples: [] }
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: "{}", value: 5 }]
