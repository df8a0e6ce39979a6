# Written by `make monitoring`; edit monitoring/alerts.py or generate.py instead.
apiVersion: 1
