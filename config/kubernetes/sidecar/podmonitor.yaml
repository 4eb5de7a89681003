# The taps' job is NAMESPACE/tokentap. They all share one file, so each workload's name takes the
# place of the upstream's. That gives each model its own budget, capacity and cost.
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
      relabelings:
        # A ReplicaSet has its Deployment's name and a hash.
        - sourceLabels: [__meta_kubernetes_pod_controller_kind, __meta_kubernetes_pod_controller_name]
          regex: ReplicaSet;(.+)-[^-]+|.+;(.+)
          targetLabel: tokentap_workload
          replacement: $1$2
      metricRelabelings:
        - sourceLabels: [upstream, tokentap_workload]
          regex: vllm;(.+)
          targetLabel: upstream
          replacement: $1
        - {action: labeldrop, regex: tokentap_workload}
