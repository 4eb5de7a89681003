# The dashboards as ConfigMaps, with the label that the sidecar of Grafana's Helm chart looks for.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
generatorOptions:
  disableNameSuffixHash: true
  labels: {grafana_dashboard: "1"}
configMapGenerator:
  - {name: tokentap-overview, files: [tokentap-overview.json=overview.json]}
  - {name: tokentap-capacity, files: [tokentap-capacity.json=capacity.json]}
  - {name: tokentap-tap, files: [tokentap-tap.json=tap.json]}
