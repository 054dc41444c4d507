# Values for KubeRay's Helm chart.
env:
  # If a head doesn't answer for this long, the operator fails its RayJob and ignores backoffLimit. The default is 300.
  # It must outlast the wait for a new node, so that the submitter's liveness probe comes first and causes a retry.
  - {name: RAYJOB_STATUS_CHECK_TIMEOUT_SECONDS, value: "604800"} # a week
