# The pods share one run. A pod exits 0 only when the whole run is complete.
apiVersion: batch/v1
kind: Job
metadata:
  name: @@name@@
spec:
  parallelism: 3  # change it at any time: kubectl patch job @@name@@ -p '{"spec": {"parallelism": 8}}'
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore  # evicted or preempted
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore  # this node's GPU or driver is at fault, so the pod is replaced
        onExitCodes: {operator: In, values: [6]}
      - action: FailJob  # a wrong run file, failed shards or a cancelled run, which a new pod would not mend
        onExitCodes: {operator: In, values: [2, 4, 5]}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shardfleet}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: @@grace@@
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true  # so that the pod has an init process to reap orphans
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shardfleet
          image: @@image@@  # build Dockerfile.shardfleet, push it, and put its name here
          command: @@command@@
          workingDir: /job
          envFrom: [{secretRef: {name: @@name@@}}]
          env:
            - name: SHARDFLEET_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports: [{name: metrics, containerPort: 9410}]  # of the pod that has the servers; it needs a token
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: @@limits@@  # threads follow `cpu` here, or with none, all the node's cores
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: job, mountPath: /job}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - @@volume@@
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}  # data loaders pass batches through it
