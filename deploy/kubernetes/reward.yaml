apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollstream-reward
spec:
  replicas: 1
  selector:
    matchLabels: {app: rollstream, role: reward}
  template:
    metadata:
      labels: {app: rollstream, role: reward}
    spec:
      automountServiceAccountToken: false
      shareProcessNamespace: true  # so that orphaned children are reaped
      terminationGracePeriodSeconds: 40
      containers:
        - name: reward
          image: rollstream
          args: [reward]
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
            requests: {cpu: "2", memory: 2Gi}
