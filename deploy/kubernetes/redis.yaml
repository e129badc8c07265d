apiVersion: v1
kind: Service
metadata:
  name: rollstream-redis
spec:
  selector: {app: rollstream, role: redis}
  ports:
    - port: 6379
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rollstream-redis
spec:
  serviceName: rollstream-redis
  selector:
    matchLabels: {app: rollstream, role: redis}
  template:
    metadata:
      labels: {app: rollstream, role: redis}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: redis:7.4
          command:
            - sh
            - -c
            - >-
              exec docker-entrypoint.sh redis-server --appendonly yes --save "" --dir /data
              --requirepass "${REDISCLI_AUTH:?the password is empty}"
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: rollstream, key: REDIS_PASSWORD}
          ports:
            - containerPort: 6379
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli ping | grep -q PONG]
            periodSeconds: 2
          resources:
            requests: {cpu: "1", memory: 8Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rollstream-redis
spec:
  podSelector:
    matchLabels: {app: rollstream, role: redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: rollstream}
      ports:
        - port: 6379
