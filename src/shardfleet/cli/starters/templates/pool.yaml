# The pool's consumers. scaler.yaml sets how many there are.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: @@name@@
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: shardfleet, app.kubernetes.io/instance: @@name@@}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shardfleet, app.kubernetes.io/instance: @@name@@}
    spec:
      terminationGracePeriodSeconds: 40  # twice the runs' `grace`, and 20 s more
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true  # so that the pod has an init process to reap orphans
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shardfleet
          image: "@@pool@@:latest"  # build Dockerfile.shardfleet, push it, and put its name here
          command: [shardfleet, consume, --pool=@@pool@@, --health-file=/tmp/healthy]
          envFrom: [{secretRef: {name: @@name@@}}]
          readinessProbe:
            exec: {command: [test, -e, /tmp/healthy]}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/job}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # Environments, models and tickets. A volume that outlives the pod spares building and fetching them again.
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}  # data loaders pass batches through it
---
# The monitor exports the gauge, also while there is no consumer. Have Prometheus scrape its port `metrics`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: @@name@@-monitor
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: shardfleet, app.kubernetes.io/instance: @@name@@-monitor}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shardfleet, app.kubernetes.io/instance: @@name@@-monitor}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9410"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: monitor
          image: "@@pool@@:latest"  # the same image
          command: [shardfleet, monitor, --bind=0.0.0.0, --port=9410]
          envFrom: [{secretRef: {name: @@name@@}}]
          ports: [{name: metrics, containerPort: 9410}]
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 30
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
