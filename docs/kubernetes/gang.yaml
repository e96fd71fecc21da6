# Four pods that start together or not at all.
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: PodGroup
metadata: {name: train}
spec: {minMember: 4}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  parallelism: 4
  completions: 4
  activeDeadlineSeconds: 3600
  template:
    metadata:
      labels: {scheduling.x-k8s.io/pod-group: train}
    spec:
      schedulerName: fluxsched
      restartPolicy: Never
      containers:
        - name: worker
          image: busybox
          command: [sleep, "30"]
          resources:
            requests: {cpu: 500m, memory: 64Mi}
