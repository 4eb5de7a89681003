# Each query gives a total for the fleet, each threshold is for one replica, and the trigger that
# asks for more replicas wins. The label `upstream` is the Deployment's name.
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
    # The replicas that the work needs, each filled to 70%. A new replica has no forecast yet, so the
    # sum is scaled up by the share of the requests that it takes.
    - type: prometheus
      name: forecast
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: |
          sum(tokentap_utilization_ratio{job="inference/tokentap",upstream="vllm"})
          * (
            sum(rate(tokentap_requests_started_total{job="inference/tokentap",upstream="vllm"}[2m]))
            / (sum(
              rate(tokentap_requests_started_total[2m])
              and tokentap_utilization_ratio{job="inference/tokentap",upstream="vllm"}
            ) > 0)
            or vector(1)
          )
        threshold: "0.7"
        # While no replica has a forecast, the answer is empty, which counts as zero.
        ignoreNullValues: "true"
    # Offered load while no replica has a forecast, and zero otherwise. Set the threshold to about
    # 80% of the capacity from `tokentap report`.
    - type: prometheus
      name: arrivals
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: |
          sum(rate(tokentap_requests_started_total{job="inference/tokentap",upstream="vllm"}[2m]))
          * (sum(absent(tokentap_utilization_ratio{job="inference/tokentap",upstream="vllm"})) or vector(0))
        threshold: "16"
        # An empty answer is a broken scrape, and no reason to scale down.
        ignoreNullValues: "false"
    # The mean number of streams that wait for a first token. It always applies, since it rises
    # when requests get heavier than either capacity assumes.
    - type: prometheus
      name: waiting
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: |
          sum(rate(tokentap_request_seconds_total{job="inference/tokentap",upstream="vllm",phase="waiting"}[2m]))
        threshold: "16"
        ignoreNullValues: "false"
