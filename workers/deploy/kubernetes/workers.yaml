# Workers with a GPU each, at tffrun-worker-0.tffrun-worker:8000 and so on.
apiVersion: v1
kind: Service
metadata:
  name: tffrun-worker
spec:
  # A driver talks to each worker by name, so there is no load balancer.
  clusterIP: None
  # A name resolves while its worker starts, so DNS caches no "not found" for it.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: tffrun-worker
  ports:
    - name: grpc
      port: 8000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tffrun-worker
spec:
  replicas: 2
  serviceName: tffrun-worker
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: tffrun-worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tffrun-worker
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9100"
    spec:
      terminationGracePeriodSeconds: 30
      # A worker runs the graphs that it is sent, so it holds no key to the cluster.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: worker
          image: registry.example/tffrun-worker:0.2.0
          command: [tffrun-worker]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --health_port=8001
            - --metrics_port=9100
            - --device=gpu
            - --token_file=/etc/tffrun/token/token
            - --drain_seconds=10
          ports:
            - { name: grpc, containerPort: 8000 }
            - { name: health, containerPort: 8001 }
            - { name: metrics, containerPort: 9100 }
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { nvidia.com/gpu: 1 }
          # Kubernetes probes in plain text, and the token's port speaks TLS.
          startupProbe:
            grpc: { port: 8001 }
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            grpc: { port: 8001 }
            timeoutSeconds: 5
          livenessProbe:
            grpc: { port: 8001 }
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: token, mountPath: /etc/tffrun/token, readOnly: true }
      volumes:
        - name: token
          secret:
            secretName: tffrun-token
            defaultMode: 0440
