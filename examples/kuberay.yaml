# A Ray cluster for `gapsum submit ray`, on Kubernetes with the KubeRay operator.
#
# UNTRIED: this file has never been applied to a Kubernetes cluster. docs/status.md says what has run.
#
# It needs an image with gapsum and its dependencies, and a ReadWriteMany volume claim named gapsum-shared.
#
#   kubectl create secret generic gapsum-ray-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f kuberay.yaml
#   kubectl exec -it "$(kubectl get pods -o name -l ray.io/cluster=gapsum,ray.io/node-type=head)" -- bash
#   cd /shared && gapsum submit ray --nodes 2 --gpus 8 --cpus 32 -- pretrain shards --out run --preset base
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: gapsum
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: false
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # The head keeps the driver, so it gets no other work. Put it on a machine that is not preempted.
    template:
      spec:
        containers:
          - name: ray-head
            image: &image YOUR-REGISTRY/gapsum:0.1.0
            env: &env
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: gapsum-ray-token, key: token}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: HF_HOME, value: /shared/huggingface}
            resources:
              limits: {cpu: "8", memory: 32Gi}
            volumeMounts: &mounts
              - {name: shared, mountPath: /shared}
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - name: shared
            persistentVolumeClaim: {claimName: gapsum-shared}
          - name: shm  # For NCCL and Ray's object store.
            emptyDir: {medium: Memory}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: *image
              env: *env
              resources:
                limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
              volumeMounts: *mounts
          volumes: *volumes
