apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
  labels:
    app.kubernetes.io/name: vllm
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vllm
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vllm
    spec:
      automountServiceAccountToken: false
      # The Service below would otherwise set VLLM_PORT, which vLLM reads as its own setting.
      enableServiceLinks: false
      # A native sidecar is stopped after the server, and these run one after another: preStop
      # (10 s), vLLM's shutdown timeout (60 s), the tap's drain (5 s) and its linger (20 s).
      terminationGracePeriodSeconds: 105
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          args:
            - Qwen/Qwen3-0.6B
            - --port=8000
            - --shutdown-timeout=60
            # The cached part of each prompt, which only the server knows, on every stream.
            - --enable-force-include-usage
            - --enable-prompt-tokens-details
            # Each request's queue and prefill times, which split its time to first token.
            - --enable-per-request-metrics
          env:
            - {name: HF_HOME, value: /models}
          ports:
            - {name: vllm, containerPort: 8000}
          # Probes go past the tap, so that a restart of the tap never costs a model load.
          startupProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests keep arriving until every node has dropped the endpoint.
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # A PersistentVolumeClaim here would save each new pod the download.
        - name: models
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
  labels:
    app.kubernetes.io/name: vllm
spec:
  selector:
    app.kubernetes.io/name: vllm
  ports:
    # Clients keep vLLM's usual port, and reach the tap.
    - {name: http, port: 8000, targetPort: 8400}
