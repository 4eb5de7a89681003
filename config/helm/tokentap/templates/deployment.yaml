{{- $repository := required "set image.repository to an image that you built from the Dockerfile" .Values.image.repository -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tokentap.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  # An old tap stops only once a new one is ready, so a bad configuration halts the roll-out.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "tokentap.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "tokentap.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        # A reload would not apply the keys that are fixed at start.
        checksum/config: {{ include "tokentap.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service's name could otherwise set a TOKENTAP_ variable.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "tokentap.gracePeriod" . }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: tokentap
          image: {{ print $repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [--config, /etc/tokentap/tokentap.toml]
          {{- with .Values.env }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            {{- range include "tokentap.trafficPorts" . | fromJsonArray }}
            - {name: {{ .name }}, containerPort: {{ .container }}}
            {{- end }}
            - {name: admin, containerPort: {{ include "tokentap.port" .Values.config.admin_listen }}}
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
          # `kubectl describe` then shows why a start failed.
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: tokentap, mountPath: /etc/tokentap, readOnly: true}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tokentap
          configMap: {name: {{ include "tokentap.name" . }}}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "tokentap.selector" . | nindent 14 }}
        {{- end }}
      {{- range $key := list "imagePullSecrets" "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
