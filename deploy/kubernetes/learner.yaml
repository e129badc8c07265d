apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rollstream-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: rollstream-learner
spec:
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore  # an eviction is no failure: the next pod resumes
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    metadata:
      labels: {app: rollstream, role: learner}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8765"}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      shareProcessNamespace: true  # so that orphaned children are reaped
      terminationGracePeriodSeconds: 600
      initContainers:
        - name: dashboard  # a sidecar: kubectl port-forward job/rollstream-learner 8765
          image: rollstream
          restartPolicy: Always
          args: [dashboard, config.yaml, run.dir=/runs/default, --host=0.0.0.0, --port=8765]
          ports:
            - {name: dashboard, containerPort: 8765}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: runs, mountPath: /runs, readOnly: true}
      containers:
        - name: learner
          image: rollstream
          args: [learner, config.yaml, run.dir=/runs/default, learner.devices=1]
          envFrom:
            - secretRef: {name: rollstream}
          env:
            - {name: REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@rollstream-redis:6379"}
            - {name: ROLLSTREAM_RUN, value: default}
            - {name: ROLLSTREAM_HEALTH_FILE, value: /tmp/rollstream-health}
          startupProbe:
            exec:
              command: [test, -e, /tmp/rollstream-health]
            periodSeconds: 10
            failureThreshold: 60
          livenessProbe:
            exec:
              command: [sh, -c, find /tmp/rollstream-health -mmin -10 | grep -q .]
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}  # as many as learner.devices
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: runs, mountPath: /runs}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
        - name: runs
          persistentVolumeClaim: {claimName: rollstream-runs}
