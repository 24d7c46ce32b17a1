apiVersion: v1
kind: Service
metadata:
  {{- include "selvage.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "selvage.selector" . | nindent 4 }}
  ports:
    - { name: http, port: {{ int .Values.service.port }}, targetPort: http }
