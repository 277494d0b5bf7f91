# A cluster for the KubeRay operator. It has never been run on Kubernetes.
#
# IMAGE needs Python and `pip install 'CHECKOUT[gpu]'`. Then:
#
#   kubectl create secret generic kernelsweep-token --from-literal=token=$(openssl rand -hex 32)
#   kubectl apply -f kuberay.yaml
#   kubectl exec -it HEAD_POD -- kernelsweep +experiment=large cluster=ray cluster.min_nodes=2 workdir=/work
apiVersion: v1
kind: ConfigMap
metadata:
  name: kernelsweep-home
data:
  # Without this file in HOME, Ray asks the cloud providers' metadata addresses at every start.
  ray_bootstrap_config.yaml: "{}"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kernelsweep-work
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 50Gi}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kernelsweep
spec:
  podSelector: &cluster {matchLabels: {ray.io/cluster: kernelsweep}}
  policyTypes: [Ingress]
  ingress: [{from: [{podSelector: *cluster}]}]
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: kernelsweep
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    # The head runs the driver and no jobs.
    rayStartParams: {num-cpus: "0", include-dashboard: "false", disable-usage-stats: "true"}
    template:
      spec:
        containers:
          - name: ray
            image: IMAGE
            env: &env
              - {name: HOME, value: /tmp}
              # With usage stats off, `ray start` would still report that much to Ray's makers.
              - {name: RAY_USAGE_STATS_REPORT_URL, value: "none:"}
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: kernelsweep-token, key: token}}
            resources: {limits: {cpu: "4", memory: 8Gi}}
            # KubeRay's own probes ask a dashboard agent that Ray's plain install doesn't serve.
            readinessProbe: &head {tcpSocket: {port: 6379}}
            livenessProbe: {<<: *head, initialDelaySeconds: 60}
            volumeMounts:
              - &bootstrap
                name: home
                mountPath: /tmp/ray_bootstrap_config.yaml
                subPath: ray_bootstrap_config.yaml
              - {name: work, mountPath: /work}
        volumes:
          - &home {name: home, configMap: {name: kernelsweep-home}}
          - {name: work, persistentVolumeClaim: {claimName: kernelsweep-work}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {node-manager-port: "6380"}
      template:
        spec:
          containers:
            - name: ray
              image: IMAGE
              env: *env
              resources: {limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}}
              readinessProbe: &worker {tcpSocket: {port: 6380}}
              livenessProbe: {<<: *worker, initialDelaySeconds: 60}
              volumeMounts: [*bootstrap]
          volumes: [*home]
