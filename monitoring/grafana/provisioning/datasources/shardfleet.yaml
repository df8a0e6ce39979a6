apiVersion: 1
datasources:
  - name: shardfleet
    uid: shardfleet-prometheus  # panels and rules refer to it
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    editable: false
    jsonData:
      timeInterval: 10s
      manageAlerts: false  # Grafana has its own copy of the rules, and would list each twice
