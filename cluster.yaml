# For Ray's cluster launcher, on AWS. docs/clusters.md says how to use it, and how to size it.
# `ray up` needs the aws extra, and the ImageId below.
cluster_name: distreplay
auth_mode: token  # the launcher gives the cluster the token in ~/.ray/auth_token
max_workers: 40
upscaling_speed: 2.0
idle_timeout_minutes: 10

provider: {type: aws, region: us-west-2, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: distreplay
  run_options: [--ulimit nofile=65536:65536]

head_node_type: head
available_node_types:
  # The driver. Its disk holds the checkpoints, also on their way to a bucket.
  head:
    resources: {CPU: 0, memory: 0}
    labels: {distreplay/autoscaling: "true"}
    node_config:
      InstanceType: m6i.2xlarge
      # Put in the id of AWS's Deep Learning Base GPU AMI. It has Docker, and an NVIDIA driver of 580 or later, which
      # torch's CUDA 13 build needs and Ray's default image lacks. This prints the id for a region:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
      #     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      ImageId: &image PUT-THE-AMI-ID-HERE
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 500}}]
  learner:
    min_workers: 0
    max_workers: 1
    resources: {CPU: 16, GPU: 1}
    labels: {ray.io/market-type: on-demand}
    docker: {worker_image: "rayproject/ray:2.61.0-py311-gpu"}
    node_config:
      InstanceType: g5.4xlarge
      ImageId: *image
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  shards:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8}
    labels: {ray.io/market-type: on-demand}
    node_config: {InstanceType: r6i.2xlarge, ImageId: *image, BlockDeviceMappings: *disk}
  workers:
    min_workers: 0
    max_workers: 30
    resources: {CPU: 16}
    labels: {ray.io/market-type: spot}
    node_config:
      InstanceType: c6i.4xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

file_mounts:
  ~/distreplay: .
cluster_synced_files: []
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - cd ~/distreplay && pip install --constraint constraints.txt ".[aws,robotics,atari]"

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
