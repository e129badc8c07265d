# A Job, so that it ends and frees its GPU at once if the config names no teacher.
# kubectl patch job rollstream-teacher -p '{"spec": {"parallelism": N}}', at any time
apiVersion: batch/v1
kind: Job
metadata:
  name: rollstream-teacher
spec:
  parallelism: 1
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore  # an eviction is no failure: the next pod takes its groups
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    metadata:
      labels: {app: rollstream, role: teacher}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      shareProcessNamespace: true  # so that orphaned children are reaped
      terminationGracePeriodSeconds: 40
      containers:
        - name: teacher
          image: rollstream
          args: [teacher]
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
            requests: {cpu: "4", memory: 24Gi}
            limits: {nvidia.com/gpu: 1}  # teacher.vllm.tensor_parallel_size
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
