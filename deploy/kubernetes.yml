apiVersion: apps/v1
kind: Deployment
metadata:
  name: banditd
spec:
  replicas: 2
  selector:
    matchLabels: { app: banditd }
  template:
    metadata:
      labels: { app: banditd }
    spec:
      terminationGracePeriodSeconds: 30 # the drain, and 5 s for each port's calls in flight
      containers:
        - name: banditd
          image: registry.example/banditd # yours, built from the Dockerfile
          args: [serve, --drain-seconds, "10", --max-connection-age, 5m, --log-format, json]
          envFrom:
            - secretRef: { name: banditd } # BANDITD_REDIS and the tokens
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8080 }
          startupProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /livez, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: { cpu: "1", memory: 512Mi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
---
apiVersion: v1
kind: Service
metadata:
  name: banditd
spec:
  clusterIP: None
  selector: { app: banditd }
  ports:
    - { name: grpc, port: 50051 }
    - { name: http, port: 8080 }
