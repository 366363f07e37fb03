# Sends Killcord each alert that has a `killcord_scope` label. Merge it into your own configuration.
route:
  receiver: others
  routes:
    - receiver: killcord
      matchers: ['killcord_scope!=""']
      # A new alert in a group waits for that group's next turn, so each scope has a group of its own.
      group_by: [killcord_scope]
      group_wait: 0s
      group_interval: 5s
      repeat_interval: 1m
      continue: true
    # Your own routes follow, so that the same alert can also page somebody.
    - receiver: others
receivers:
  - name: others
  - name: killcord
    # Each controller is told, so that losing one loses no stop. One firing still makes one record.
    webhook_configs:
      - &controller
        url: https://killcord-1.internal:7117/v1/alerts
        send_resolved: false
        # Killcord refuses a larger notification whole, but warns of one that was cut.
        max_alerts: 5000
        http_config:
          authorization: { credentials_file: /etc/alertmanager/killcord-token }
      - <<: *controller
        url: https://killcord-2.internal:7117/v1/alerts
      - <<: *controller
        url: https://killcord-3.internal:7117/v1/alerts
