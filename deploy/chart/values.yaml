image:
  # Required: where you pushed the image that deploy/Dockerfile builds.
  repository: ""
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

args: [serve]
# The service's name as its variables spell it.
envPrefix: ORDERS

# Settings by key, such as `http.max_in_flight: 2000`.
settings:
  log.format: json
# Settings whose values are in Secrets, such as `keys.admin.secret: {name: orders, key: admin-key}`.
secrets: {}

database:
  # postgres, sqlite or none. The first two set the app's `database_url` and `pool_size`.
  engine: postgres
  # Required for postgres: the Secret that holds the URL.
  urlSecret:
    name: ""
    key: database-url
  poolSize: 10
  # How many of PostgreSQL's connections this release may use.
  connectionBudget: 90
  # The volume for sqlite. It outlives the release.
  storage:
    size: 10Gi
    className: ""

# With autoscaling, the fewest replicas.
replicas: 2
autoscaling:
  enabled: true
  maxReplicas: 4
  # Of the CPU request.
  cpuPercent: 70

# The pod's grace period is computed from these.
drain:
  delaySeconds: 5
  timeoutSeconds: 20
  graceSeconds: 5
  # The longest that the app shields its work from a stop: 10 s to record a charge, and 30 s to commit it.
  commitSeconds: 40

# The CPU limit sets the number of carriers. With none, there is one for each of the node's cores.
resources:
  requests: { cpu: "1", memory: 256Mi }
  limits: { cpu: "2", memory: 1Gi }

# A profile's path under the kubelet's seccomp directory, or empty for the runtime's default.
seccompProfile: ""

service:
  type: ClusterIP
  port: 80
  annotations: {}

networkPolicy:
  enabled: true
  # The NetworkPolicy peers that may reach the admin port, such as Prometheus.
  adminFrom: []

podAnnotations: {}
nodeSelector: {}
tolerations: []
volumes: []
volumeMounts: []
