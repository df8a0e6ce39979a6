apiVersion: 1
providers:
  - name: shardfleet
    type: file
    folder: shardfleet
    allowUiUpdates: false
    options:
      path: /etc/grafana/dashboards
