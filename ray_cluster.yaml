# An autoscaling cluster on AWS. Deploy infra/aws.yaml first, then run `ray up ray_cluster.yaml`
# in this folder. See docs/deployment.md.
cluster_name: cmi # The head's role may manage only instances of this cluster.
auth_mode: token
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  # A stopped worker would keep its disk, and its bill.
  cache_stopped_nodes: false
  key_pair: { key_name: cmi }

auth:
  ssh_user: ec2-user

head_node_type: head

# cmi reads `resources` and `max_workers` to learn how far the cluster can grow, so every type states both.
available_node_types:
  head:
    max_workers: 0
    resources: { CPU: 16, GPU: 0 }
    node_config: &node
      InstanceType: m6i.4xlarge
      # Holds the AMI and the security group. Without a group, Ray would open SSH to the world.
      LaunchTemplate: { LaunchTemplateName: cmi-node, Version: $Latest }
      # Without a profile, Ray would create a role with full access to EC2 and S3.
      IamInstanceProfile: { Name: cmi-head }
      MetadataOptions: { HttpEndpoint: enabled, HttpTokens: required, HttpPutResponseHopLimit: 1 }
      BlockDeviceMappings:
        - DeviceName: /dev/xvda
          Ebs: { VolumeSize: 500, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true }

  gpu:
    min_workers: 0
    max_workers: 4
    resources: { CPU: 48, GPU: 4 }
    node_config: &worker
      <<: *node
      InstanceType: g5.12xlarge
      IamInstanceProfile: { Name: cmi-worker }
      BlockDeviceMappings:
        - DeviceName: /dev/xvda
          Ebs: { VolumeSize: 250, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true }

  gpu_spot:
    min_workers: 0
    max_workers: 0
    resources: { CPU: 48, GPU: 4 }
    node_config:
      <<: *worker
      InstanceMarketOptions:
        MarketType: spot
        # A persistent request would bring back an instance that the autoscaler has given up.
        SpotOptions: { SpotInstanceType: one-time, InstanceInterruptionBehavior: terminate }

file_mounts:
  ~/src/README.md: README.md
  ~/src/pyproject.toml: pyproject.toml
  ~/src/requirements.lock: requirements.lock
  ~/src/cmi: cmi
  ~/src/pipelines: pipelines
  # NAME=value lines for every node, such as MLflow's credentials. Keep the file outside the clone.
  # ~/cmi.env: ~/.config/cmi/nodes.env

rsync_exclude: [__pycache__]

setup_commands:
  # The AMI fixes dnf's release, so all nodes get the same Python, as Ray demands.
  # torch.compile needs the compiler and the headers.
  - sudo dnf install -y -q python3.11 python3.11-devel gcc-c++
  - python3.11 -m venv ~/venv
  - ~/venv/bin/pip install --quiet --no-cache-dir --no-deps -r ~/src/requirements.lock
  - ~/venv/bin/pip install --quiet --no-deps --no-build-isolation ~/src
  # Ray reads ~/.bashrc before each command that it runs on a node.
  - |
    cat > ~/.cmi_profile <<'END'
    export PATH="$HOME/venv/bin:$PATH"
    if [ -f ~/cmi.env ]; then set -a; . ~/cmi.env; set +a; fi
    END
    grep -q cmi_profile ~/.bashrc || echo '. ~/.cmi_profile' >> ~/.bashrc

# Ray's default here installs a boto3 outside the lock.
head_setup_commands: []

# The launcher exports OMP_NUM_THREADS=1, which would hold every task to one thread.
head_start_ray_commands:
  - ray stop
  - >-
    unset OMP_NUM_THREADS; ulimit -n "$(ulimit -Hn)";
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - unset OMP_NUM_THREADS; ulimit -n "$(ulimit -Hn)"; ray start --address="$RAY_HEAD_IP:6379"
  # Drains the node on a spot notice. It must outlive the SSH session, and the lock keeps a
  # restart of Ray from adding a second one.
  - >-
    RAY_ADDRESS="$RAY_HEAD_IP:6379" nohup setsid --fork flock --nonblock ~/spot.lock
    python -m pipelines.spot < /dev/null >> ~/spot.log 2>&1
