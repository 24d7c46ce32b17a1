{{- define "selvage.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "selvage.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "selvage.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
  helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{- define "selvage.mostReplicas" -}}
{{ ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled | int }}
{{- end }}

{{/* Helm reads every number as a float, and would print a million as 1e+06. */}}
{{- define "selvage.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{/* Refuses values that would install and then lose data or fail under load. */}}
{{- define "selvage.check" -}}
{{- $database := .Values.database }}
{{- $most := include "selvage.mostReplicas" . | int }}
{{- if and (eq $database.engine "sqlite") (or (gt $most 1) .Values.autoscaling.enabled) }}
  {{- fail "SQLite allows one replica: set replicas=1 and autoscaling.enabled=false, or use database.engine=postgres" }}
{{- end }}
{{- if .Values.autoscaling.enabled }}
  {{- if or (lt (int .Values.replicas) 1) (gt (int .Values.replicas) $most) }}
    {{- fail "with autoscaling, replicas must be from 1 to autoscaling.maxReplicas" }}
  {{- end }}
  {{- if not (or (dig "requests" "cpu" "" .Values.resources) (dig "limits" "cpu" "" .Values.resources)) }}
    {{- fail "autoscaling needs resources.requests.cpu" }}
  {{- end }}
{{- end }}
{{- $needed := mul 2 $most $database.poolSize }}
{{- if and (eq $database.engine "postgres") (gt $needed (int64 $database.connectionBudget)) }}
  {{- fail (printf "a rollout can open %d connections (2 x %d replicas x database.poolSize), but database.connectionBudget is %d" $needed $most (int $database.connectionBudget)) }}
{{- end }}
{{- end }}

{{/* The container's variables. Each setting may have only one source. */}}
{{- define "selvage.env" -}}
{{- $database := .Values.database }}
{{- $drain := .Values.drain }}
{{- $own := dict "listen" "[::]:8080" "admin_listen" "[::]:9090" }}
{{- range $step := list "delay" "timeout" "grace" }}
  {{- $_ := set $own (print "drain." $step) (printf "%ds" (get $drain (print $step "Seconds") | int)) }}
{{- end }}
{{- if ne $database.engine "none" }}
  {{- $_ := set $own "pool_size" $database.poolSize }}
{{- end }}
{{- if eq $database.engine "sqlite" }}
  {{- $_ := set $own "database_url" (printf "sqlite://%s.db" (lower .Values.envPrefix)) }}
{{- else if eq $database.engine "postgres" }}
  {{- $_ := required "set database.urlSecret.name to the Secret that holds the PostgreSQL URL" $database.urlSecret.name }}
  {{- $_ := set $own "database_url" $database.urlSecret }}
{{- end }}
{{- $seen := dict }}
{{- range $source := list $own .Values.settings .Values.secrets }}
{{- range $key, $value := $source }}
{{- $name := regexReplaceAll "[._-]+" (upper $key) "_" }}
{{- if hasKey $seen $name }}
  {{- fail (printf "setting %s is given twice, or is one that the chart sets from its own values" $key) }}
{{- end }}
{{- $_ := set $seen $name true }}
- name: {{ $.Values.envPrefix }}_{{ upper $key | replace "." "__" | replace "-" "_" }}
  {{- if kindIs "map" $value }}
  valueFrom:
    secretKeyRef: {{ toJson $value }}
  {{- else }}
  {{- /* Kubernetes would expand $(NAME). */}}
  value: {{ include "selvage.text" $value | replace "$" "$$" | quote }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
