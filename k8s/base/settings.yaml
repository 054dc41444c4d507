# The environment of every Ray pod.
apiVersion: v1
kind: ConfigMap
metadata:
  name: raytrainer
data:
  RAYTRAINER_STORAGE: /checkpoints
  MLFLOW_TRACKING_URI: http://mlflow:5000
  # A node that has died is known in seconds, and Ray then rebuilds the data that it held.
  RAY_health_check_period_ms: "1000"
  RAY_health_check_timeout_ms: "5000"
  RAY_health_check_failure_threshold: "3"
  # Time to hand over or save after a pod's SIGTERM. terminationGracePeriodSeconds must be longer.
  RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: "100"
  # The same after `ray job stop`, whose default is 3.
  RAY_JOB_STOP_WAIT_TIME_S: "100"
  RAY_USAGE_STATS_ENABLED: "0"
  RAY_USAGE_STATS_REPORT_URL: "disabled:"
