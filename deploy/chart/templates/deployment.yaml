{{- include "selvage.check" . }}
{{- $sqlite := eq .Values.database.engine "sqlite" }}
{{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "selvage.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    {{- if $sqlite }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
    {{- end }}
  selector:
    matchLabels:
      {{- include "selvage.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "selvage.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- /* Requests and then detached threads each get the grace; 10 s covers flushing traces and logs. */}}
      {{- with .Values.drain }}
      terminationGracePeriodSeconds: {{ add .delaySeconds .timeoutSeconds (mul 2 .graceSeconds) (.commitSeconds | default 40) 10 }}
      {{- end }}
      automountServiceAccountToken: false
      {{- /* Another Service's variables could start with the prefix, and an unknown setting stops start-up. */}}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "selvage.selector" $ | nindent 14 }}
        {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          {{- with .Values.seccompProfile }}
          type: Localhost
          localhostProfile: {{ quote . }}
          {{- else }}
          type: RuntimeDefault
          {{- end }}
      containers:
        - name: app
          image: {{ printf "%s:%s" $repository (include "selvage.text" (.Values.image.tag | default .Chart.AppVersion)) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{ toJson .Values.args }}
          env:
            {{- include "selvage.env" . | trim | nindent 12 }}
          ports:
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 9090 }
          {{- /* /livez answers during migrations, so a long one is never killed. */}}
          startupProbe:
            httpGet: { path: /livez, port: admin }
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /livez, port: admin }
            periodSeconds: 10
            timeoutSeconds: 3
            failureThreshold: 3
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            {{- if $sqlite }}
            - { name: data, mountPath: /data }
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- if $sqlite }}
        - name: data
          persistentVolumeClaim: { claimName: {{ quote .Release.Name }} }
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
