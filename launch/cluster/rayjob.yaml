# For KubeRay 1.6 or later. Put in your image (see Dockerfile), your bucket and your cloud's label for spot nodes.
# Make the secret `bucket-credentials`, with the AWS_ variables, and the one that holds Ray's token:
#   kubectl create secret generic ray-token --from-literal=auth_token="$(openssl rand -hex 32)"
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distreplay
spec:
  entrypoint: >-
    distreplay train atari_apex --resume run.dir=s3://my-bucket/pong runtime.address=auto
    learner.device=cuda replay.shards=4 workers.count=64
  backoffLimit: 3  # each try gets a new cluster, and resumes from the bucket
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: &image distreplay:0.4.0
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    # KubeRay reads this token to follow the job, and hands it to every container.
    authOptions: {mode: token, secretName: ray-token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", memory: "0"}
      labels: {distreplay/autoscaling: "true"}
      template:
        spec:
          containers:
            - name: head
              image: *image
              envFrom: [{secretRef: {name: bucket-credentials}}]
              resources:
                limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 100Gi}
    workerGroupSpecs:
      - groupName: learner
        replicas: 0
        minReplicas: 0
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: learner
                image: *image
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
      - groupName: shards
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: shards
                image: *image
                resources:
                  limits: {cpu: "2", memory: 32Gi}
      - groupName: workers
        replicas: 0
        minReplicas: 0
        maxReplicas: 30
        rayStartParams: {}
        labels: {ray.io/market-type: spot}
        template:
          spec:
            nodeSelector: {karpenter.sh/capacity-type: spot}
            containers:
              - name: workers
                image: *image
                resources:
                  limits: {cpu: "16", memory: 16Gi}
