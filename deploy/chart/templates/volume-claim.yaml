{{- if eq .Values.database.engine "sqlite" -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "selvage.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.database.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ quote .Values.database.storage.size }} }
{{- end }}
