# A long-lived cluster for `ray job submit`. Idle, it is a head alone.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raytrainer
spec:
  rayVersion: 2.61.0 # the image's. The operator hands the token to the pods only where this is set.
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 60
    resources:
      requests: {cpu: 250m, memory: 512Mi}
      limits: {cpu: 500m, memory: 512Mi}
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # it runs the driver, and no worker
    template:
      spec:
        affinity:
          nodeAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
                - matchExpressions:
                    - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                    - {key: cloud.google.com/gke-preemptible, operator: NotIn, values: ["true"]}
                    - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                    - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                    - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
        terminationGracePeriodSeconds: 120
        securityContext: &nonroot
          runAsNonRoot: true
          runAsUser: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: head
            image: raytrainer
            envFrom:
              - configMapRef: {name: raytrainer}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
            securityContext: *unprivileged
            volumeMounts:
              - {name: checkpoints, mountPath: /checkpoints}
        volumes:
          - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
  workerGroupSpecs:
    - groupName: workers
      # A job is submitted only once `replicas` pods run. With none, it starts on whatever the autoscaler gets.
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 120
          securityContext: *nonroot
          containers:
            - name: worker
              image: raytrainer
              envFrom:
                - configMapRef: {name: raytrainer}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              securityContext: *unprivileged
              volumeMounts:
                - {name: checkpoints, mountPath: /checkpoints}
          volumes:
            - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
