# ray up cluster.yaml: a CPU head, CPU nodes that collate, and GPU nodes that come and go, on AWS.
# It has been checked against Ray's schema, and has never been launched. See docs/clusters.md.
# Replace what says CHANGE-ME.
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
  image: CHANGE-ME/raytrain:0.1.0  # Built from jobs/Dockerfile, which pins every version.
  container_name: raytrain
  run_options: ["--ulimit nofile=65536:65536", "--shm-size=16g"]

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
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  collators:
    min_workers: 1  # Collators reserve no core, so the autoscaler would never add a node for them.
    max_workers: 2
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      BlockDeviceMappings: *disk
      # The shared storage is a bucket. This role, and the head's, must be allowed to read and write it.
      IamInstanceProfile: &storage_role {Name: CHANGE-ME}
  gpus:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      BlockDeviceMappings: *disk
      IamInstanceProfile: *storage_role
      # For spot machines, with `scaling.workers: [1, 8]` in the job:
      # InstanceMarketOptions: {MarketType: spot}

setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
