apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: digits
  labels: {app.kubernetes.io/component: job}
spec:
  # A retry gets a new cluster and keeps only this line, so the run's name belongs in it.
  # So does the device, since the cluster has no worker until the run asks for one.
  entrypoint: python jobs/digits.py --run.name digits --cluster.workers 1 4 --cluster.device cpu
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  rayClusterSpec: {} # kustomization.yaml copies the RayCluster's here
  submitterPodTemplate:
    metadata:
      labels: {app.kubernetes.io/component: submitter}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: raytrainer
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
