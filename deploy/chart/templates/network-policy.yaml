{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "selvage.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "selvage.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: http }]
    {{- with .Values.networkPolicy.adminFrom }}
    - ports: [{ port: admin }]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
