# KEDA keeps as many consumers as the pool's runs could use.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: @@name@@
spec:
  scaleTargetRef:
    name: @@name@@
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 15
  cooldownPeriod: 300  # seconds without work, before the last consumer goes
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090  # put yours here
        query: @@query@@
        threshold: "1"  # consumers in a pod
        ignoreNullValues: "false"  # with no monitor, keep the pods that there are
