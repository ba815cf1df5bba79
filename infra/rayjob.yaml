# One run on a cluster of its own. Needs KubeRay 1.5.1 or newer, and a Secret and a ServiceAccount
# named cmi. Set the image and the two buckets first. See docs/deployment.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: cmi
spec:
  entrypoint: cmi run --data s3://my-data/rgbd --store s3://my-store/cmi
  # Ray kills a stopped job after 3 s by default, too soon to write a checkpoint.
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "120"
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: { mode: token }
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: cmi
          terminationGracePeriodSeconds: 120
          securityContext: &pod
            runAsNonRoot: true
            seccompProfile: { type: RuntimeDefault }
          containers:
            - name: ray-head
              image: &image cmi:local
              envFrom: &secrets
                - secretRef: { name: cmi }
              securityContext: &container
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
              resources:
                limits: { cpu: "8", memory: 32Gi, ephemeral-storage: 100Gi }
              volumeMounts: &mounts
                - { name: shared-memory, mountPath: /dev/shm }
          volumes:
            - name: shared-memory
              emptyDir: { medium: Memory, sizeLimit: 12Gi }
    workerGroupSpecs:
      - groupName: gpu
        # Fixed: here cmi has no cluster file to tell it how far the cluster could grow.
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: cmi
            terminationGracePeriodSeconds: 120
            securityContext: *pod
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                securityContext: *container
                resources:
                  limits: { cpu: "40", memory: 160Gi, ephemeral-storage: 100Gi, nvidia.com/gpu: "4" }
                volumeMounts: *mounts
            # Loader processes, NCCL and Ray's object store all use /dev/shm, which is 64 MB by default.
            volumes:
              - name: shared-memory
                emptyDir: { medium: Memory, sizeLimit: 64Gi }
