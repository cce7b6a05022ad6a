# kubectl apply -f jobs/rayjob.yaml: one sweep on a cluster of its own, through the KubeRay operator.
# It needs KubeRay 1.5.1 or newer, for the token. Replace what says CHANGE-ME.
# The service account needs what jobs/aws/worker-policy.json allows on the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raytrain
spec:
  entrypoint: python -m raytrain tune jobs/sweep.yaml storage=s3://CHANGE-ME/runs scaling.device=gpu
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "120"
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # The same command resumes, so a lost head costs only the time since the last checkpoint.
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: CHANGE-ME
          containers:
            - name: ray-head
              image: CHANGE-ME/raytrain:0.2.0
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: collators
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: CHANGE-ME
            containers:
              - name: ray-worker
                image: CHANGE-ME/raytrain:0.2.0
                resources:
                  limits: {cpu: "8", memory: 16Gi}
      - groupName: gpus
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: CHANGE-ME
            terminationGracePeriodSeconds: 120
            containers:
              - name: ray-worker
                image: CHANGE-ME/raytrain:0.2.0
                env:  # A pod that is told to leave drains this long, and the workers save meanwhile. Ray's default is 30.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}
