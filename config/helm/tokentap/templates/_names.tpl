{{- define "tokentap.name" -}}
{{- if contains "tokentap" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{ .Release.Name }}-tokentap
{{- end -}}
{{- end -}}

{{- define "tokentap.selector" -}}
app.kubernetes.io/name: tokentap
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tokentap.labels" -}}
{{ include "tokentap.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* The name, the namespace and the labels of an object. `labels` comes last, to be added to. */}}
{{- define "tokentap.metadata" -}}
name: {{ include "tokentap.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "tokentap.labels" . | nindent 2 }}
{{- end -}}
