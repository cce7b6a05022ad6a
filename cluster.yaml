# ray up cluster.yaml: a CPU head, CPU nodes that collate, and GPU nodes that come and go, on AWS.
# Replace what says CHANGE-ME. docs/clusters.md has the steps, and docs/limits.md what has never been run.
cluster_name: raytrain
max_workers: 10
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  # Ray's own security group admits SSH alone. Reach the dashboard through `ray dashboard cluster.yaml`.

auth:
  ssh_user: ubuntu

docker:
  image: CHANGE-ME-REGISTRY/raytrain:0.2.0  # Built from jobs/Dockerfile, which pins every version.
  container_name: raytrain
  run_options: ["--ulimit nofile=65536:65536", "--shm-size=16g"]

# On each machine, before its image is pulled. For a public image, leave the list empty.
initialization_commands:
  - aws ecr get-login-password --region us-west-2 | docker login --username AWS --password-stdin CHANGE-ME-REGISTRY

# Every node needs the same token. `ray get-auth-token --generate` makes this file.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
cluster_synced_files: []

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It runs the drivers, and neither workers nor collators.
    node_config:
      InstanceType: m6i.2xlarge
      # It has Docker, and a driver for torch's CUDA 13, which needs 580 or newer. Ray's default has an older one.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: raytrain-head}  # jobs/aws/head-policy.json
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  collators:
    min_workers: 0  # A run asks for one when its workers wait for batches.
    max_workers: 2
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: &worker_role {Name: raytrain-worker}  # jobs/aws/worker-policy.json
  gpus:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    docker:
      worker_run_options: ["--gpus all"]
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: *worker_role
      # For spot machines, with `scaling.workers: [1, 8]` in the job:
      # InstanceMarketOptions: {MarketType: spot}

setup_commands: []
head_setup_commands: []  # Ray's default would install boto3, which the image has.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
