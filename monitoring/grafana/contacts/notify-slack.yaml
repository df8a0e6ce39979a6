# Written by `make monitoring`; edit monitoring/alerts.py or generate.py instead.
apiVersion: 1
contactPoints:
- name: shardfleet
  receivers:
  - uid: shardfleet-slack
    type: slack
    settings:
      url: $SLACK_WEBHOOK_URL
policies:
- receiver: shardfleet
  group_by:
  - alertname
  - run_id
