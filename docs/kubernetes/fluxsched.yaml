apiVersion: v1
kind: ServiceAccount
metadata: {name: fluxsched, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: fluxsched}
rules:
  - apiGroups: [""]
    resources: [nodes, pods, namespaces, persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/binding, pods/eviction, events]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [batch]  # for activeDeadlineSeconds
    resources: [jobs]
    verbs: [list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]  # for a PodGroup's priorityClassName
    resources: [priorityclasses]
    verbs: [list, watch]
  - apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [list, watch]
  - apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh]
    resources: [podgroups/status]
    verbs: [patch]
  - apiGroups: [scheduling.volcano.sh]  # for definitions that have no status subresource
    resources: [podgroups]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: fluxsched}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fluxsched}
subjects:
  - {kind: ServiceAccount, name: fluxsched, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: fluxsched, namespace: kube-system}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [fluxsched]
    verbs: [get, update]
  - apiGroups: [coordination.k8s.io]  # RBAC cannot limit this one by name
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: fluxsched, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fluxsched}
subjects:
  - {kind: ServiceAccount, name: fluxsched, namespace: kube-system}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: fluxsched, namespace: kube-system}
data:
  config.toml: |
    version = 1

    [scheduler]
    policy = "easy"
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: fluxsched, namespace: kube-system}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: fluxsched}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fluxsched}
    spec:
      serviceAccountName: fluxsched
      priorityClassName: system-cluster-critical
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: fluxsched}
      containers:
        - name: fluxsched
          image: fluxsched
          imagePullPolicy: IfNotPresent
          args: [serve, --kubernetes, --config, /etc/fluxsched/config.toml]
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/fluxsched, readOnly: true}
            - {name: state, mountPath: /var/lib/fluxsched}
      volumes:
        - name: config
          configMap: {name: fluxsched}
        - name: state
          emptyDir: {}
