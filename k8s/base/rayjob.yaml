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
  submitterConfig: {backoffLimit: 2} # A new submitter follows the same job, or submits it to a new head.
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
          # KubeRay's submitter waits for a lost head for ever. This fails it after a minute, and KubeRay retries a
          # RayJob whose submitters have all failed.
          livenessProbe:
            exec:
              command:
                - python
                - -c
                - |
                  import os, urllib.request
                  urllib.request.urlopen(f"http://{os.environ['RAY_DASHBOARD_ADDRESS']}/api/gcs_healthz", timeout=8)
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
            terminationGracePeriodSeconds: 1
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
