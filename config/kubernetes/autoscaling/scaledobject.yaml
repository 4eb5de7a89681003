# Each query gives a total for the fleet, each threshold is for one replica, and the trigger that
# asks for more replicas wins.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef:
    name: vllm
  # With no pod there is no tap to see a request arrive.
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A model takes minutes to load, and the queue stays until it has.
        scaleUp:
          policies:
            - {type: Pods, value: 2, periodSeconds: 300}
        scaleDown:
          stabilizationWindowSeconds: 900
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  triggers:
    # Offered load. Set the threshold to about 80% of the capacity from `tokentap report`.
    - type: prometheus
      name: arrivals
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(rate(tokentap_requests_started_total{job="inference/tokentap"}[2m]))
        threshold: "16"
        # An empty answer is a broken scrape, and no reason to scale down.
        ignoreNullValues: "false"
    # The mean number of streams that wait for a first token. It rises when requests get heavier
    # than those that the capacity was measured with.
    - type: prometheus
      name: waiting
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(rate(tokentap_request_seconds_total{job="inference/tokentap",phase="waiting"}[2m]))
        threshold: "16"
        ignoreNullValues: "false"
