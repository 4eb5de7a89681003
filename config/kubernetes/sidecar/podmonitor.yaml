# The taps' job is NAMESPACE/tokentap.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tokentap
spec:
  selector:
    matchLabels:
      tokentap: sidecar
  podMetricsEndpoints:
    - port: tap-admin
      path: /metrics
      interval: 15s
