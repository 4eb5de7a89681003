# docs/deploy.md has examples.

image:
  # Required. No image is published, so build one from the Dockerfile and push it.
  repository: ""
  # The chart's appVersion if empty. It may end in a digest: 0.1.0@sha256:...
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The upstream that takes every request which none in config.upstream takes. It may have any key of
# an [[upstream]]. Its url is required, unless config.upstream is enough. Give the accelerators and
# the cost_per_hour of the whole pool: the chart divides them among the taps.
upstream:
  name: default
  url: ""

# tokentap.toml, written as YAML. docs/configuration.md has the keys. A change rolls the pods.
config:
  # On an IPv6 or dual-stack cluster, write [::] in place of 0.0.0.0.
  listen: "0.0.0.0:8400"
  admin_listen: "0.0.0.0:8401"
  limits:
    # Raise resources.limits.memory along with this.
    max_connections: 4000
  # The pod's grace period follows from these three.
  shutdown:
    # Requests keep arriving until every node has dropped the endpoint.
    delay: 10s
    # Longer than your longest request. The stage ends as soon as the last request does.
    drain: 10m
    # Longer than podMonitor.interval, so that the last requests are scraped.
    linger: 20s

# Each tap sees only its share of the requests; see "What a tap in front of a pool measures".
replicas: 2

service:
  type: ClusterIP
  # An upstream with a `listen` of its own gets that port too. The admin port is not in the Service.
  port: 8400
  annotations: {}
  # PreferDualStack gives the Service an address of each family.
  ipFamilyPolicy: SingleStack

# These two need the Prometheus Operator. kube-prometheus-stack selects by the label `release`.
podMonitor:
  enabled: false
  labels: {}
  # The rules need a scrape at least once a minute.
  interval: 15s
rules:
  # They cover every tap, so turn them on in only one release for each Prometheus.
  enabled: false
  labels: {}
  # The address of your copy of the runbook, for the links in the alerts.
  runbookUrl: docs/runbook.md

# ConfigMaps for the sidecar of Grafana's chart. Turn them on in only one release for each Grafana.
dashboards:
  enabled: false
  # The release's namespace if empty.
  namespace: ""
  labels: {grafana_dashboard: "1"}
  annotations: {}

networkPolicy:
  enabled: false
  # The peers that may send requests: by default, the pods of this namespace. [] admits nobody.
  clients:
    - podSelector: {}
  # The peers that may reach the admin port, which has no authentication. [] admits nobody.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Rules for the upstreams and any collector. DNS is added to them. [] leaves egress open.
  egress: []

# For variables such as OTEL_EXPORTER_OTLP_HEADERS, and for certificates and tokenizers.
env: []
envFrom: []
volumes: []
volumeMounts: []

resources:
  requests: {cpu: 250m, memory: 128Mi}
  # No CPU limit: a throttled tap delays tokens and misreads their times.
  # The memory holds 4,000 long prompts that all wait.
  limits: {memory: 768Mi}

# Together they meet the restricted Pod Security Standard. Set a key to null to leave it out.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

podLabels: {}
podAnnotations: {}
serviceAccountName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# If empty, the taps prefer different nodes.
topologySpreadConstraints: []
