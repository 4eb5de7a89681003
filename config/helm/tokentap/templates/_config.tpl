{{/* The tap's whole configuration, as JSON: `config`, with `upstream` as its last upstream. */}}
{{- define "tokentap.config" -}}
{{- $upstreams := deepCopy (.Values.config.upstream | default list) -}}
{{- if .Values.upstream.url -}}
  {{- $upstreams = append $upstreams (deepCopy .Values.upstream) -}}
{{- end -}}
{{- if not $upstreams -}}
  {{- fail "set upstream.url to the server or API to meter, such as http://vllm:8000" -}}
{{- end -}}
{{- /* The dashboards add up what the taps declare, so each declares its share of the pool. */ -}}
{{- range $upstream := $upstreams -}}
  {{- range $key, $whole := pick $upstream "accelerators" "cost_per_hour" -}}
    {{- $_ := set $upstream $key (divf $whole (max 1 $.Values.replicas)) -}}
  {{- end -}}
{{- end -}}
{{- set (deepCopy .Values.config) "upstream" $upstreams | toJson -}}
{{- end -}}

{{/* The port of an address. */}}
{{- define "tokentap.port" -}}
{{ splitList ":" . | last }}
{{- end -}}

{{/* The traffic ports, as a JSON list: the main one, and then those of single upstreams. */}}
{{- define "tokentap.trafficPorts" -}}
{{- $config := include "tokentap.config" . | fromJson -}}
{{- $scheme := ternary "https" "http" (not (empty $config.tls)) -}}
{{- $main := include "tokentap.port" $config.listen -}}
{{- $ports := list (dict "name" $scheme "container" $main "service" (toJson .Values.service.port)) -}}
{{- range $config.upstream -}}
  {{- $port := include "tokentap.port" (.listen | default $config.listen) -}}
  {{- if ne $port $main -}}
    {{- $ports = append $ports (dict "name" (print $scheme "-" $port) "container" $port "service" $port) -}}
  {{- end -}}
{{- end -}}
{{- uniq $ports | toJson -}}
{{- end -}}

{{/* The stages of the shutdown, and 10 s in which the tap writes out its log and its spans. */}}
{{- define "tokentap.gracePeriod" -}}
{{- $units := dict "ms" 0.001 "s" 1 "m" 60 "min" 60 "h" 3600 -}}
{{- $seconds := 10 -}}
{{- range .Values.config.shutdown -}}
  {{- $unit := regexFind "[a-z]+$" . -}}
  {{- $seconds = addf $seconds (mulf (trimSuffix $unit .) (get $units $unit)) -}}
{{- end -}}
{{- ceil $seconds | int -}}
{{- end -}}
