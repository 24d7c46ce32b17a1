{{- if gt (include "selvage.mostReplicas" . | int) 1 -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "selvage.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  {{- /* A database outage makes every pod unready, which must not block a node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "selvage.selector" . | nindent 6 }}
{{- end }}
