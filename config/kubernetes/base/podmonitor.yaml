# vLLM's own metrics, for the engine's row of the overview, in the job NAMESPACE/vllm.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vllm
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vllm
  podMetricsEndpoints:
    - port: vllm
      path: /metrics
      interval: 15s
