# Runs train.py, an unchanged TFF script in the config map tffrun-script, on the workers.
apiVersion: batch/v1
kind: Job
metadata:
  name: tffrun-driver
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: driver
          image: registry.example/tffrun-driver:0.2.0
          command: [tffrun, /script/train.py]
          env:
            - name: TFFRUN_WORKERS # One for each replica in workers.yaml.
              value: tffrun-worker-0.tffrun-worker:8000,tffrun-worker-1.tffrun-worker:8000
            - name: TFFRUN_TOKEN
              valueFrom:
                secretKeyRef: { name: tffrun-token, key: token }
          resources:
            requests: { cpu: "2", memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: script, mountPath: /script, readOnly: true }
      volumes:
        - name: script
          configMap: { name: tffrun-script }
